"""AdamW in one pass over memory."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import backends
from .backends import reference
from .backends.interface import AdamWSlot, AdamWSpec
from .ops.recording import opaque


class SlicedAdamW(torch.optim.Optimizer):
    """Gives the results of `torch.optim.AdamW`, and exchanges state dicts with it.

    That algorithm keeps moving inactive weights, by momentum and decay. With `active_only=True`,
    weights and moments change only where the gradient is not zero: inside the blocks of the
    subnets that ran, and there not in unused embedding rows. Steps are counted per tensor.

    `lr` may be a float32 tensor. Under `GradScaler`, an overflow leaves everything unchanged.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        active_only: bool = False,
    ) -> None:
        for name, value in ("lr", lr), ("eps", eps), ("weight_decay", weight_decay):
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "active_only": active_only})

    @opaque
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Everything is checked before anything changes.
        batches = [(group, self._slots(group)) for group in self.param_groups]
        for group, by_kind in batches:
            for (device, dtype), slots in by_kind.items():
                self._update(self._spec(group, device), slots, device, dtype)
        return loss

    def _spec(self, group: dict[str, Any], device: torch.device) -> AdamWSpec:
        def on_device(value: Any) -> Any:
            return _own_shard(value).to(device, torch.float32) if torch.is_tensor(value) else value

        lr = group["lr"]
        return AdamWSpec(
            on_device(lr) if isinstance(lr, Tensor) else float(lr),
            (float(group["betas"][0]), float(group["betas"][1])),
            float(group["eps"]),
            float(group["weight_decay"]),
            group.get("active_only", self.defaults["active_only"]),
            # GradScaler sets these two for the duration of a step.
            on_device(getattr(self, "grad_scale", None)),
            on_device(getattr(self, "found_inf", None)),
        )

    def _slots(
        self, group: dict[str, Any]
    ) -> dict[tuple[torch.device, torch.dtype], list[AdamWSlot]]:
        for option in "amsgrad", "maximize":
            if group.get(option):
                raise ValueError(f"SlicedAdamW does not implement {option}=True")
        by_kind = defaultdict(list)
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            if grad.is_sparse or param.is_complex():
                raise TypeError("SlicedAdamW needs real parameters with dense gradients")
            state, device = self.state[param], param.device
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["exp_avg"] = torch.zeros_like(param)
                state["exp_avg_sq"] = torch.zeros_like(param)
            step = state["step"]
            if not isinstance(step, Tensor) or step.device != device or step.dtype != torch.float32:
                step = state["step"] = torch.tensor(float(step), dtype=torch.float32, device=device)
            tensors = map(_own_shard, (param, grad, state["exp_avg"], state["exp_avg_sq"], step))
            slot = AdamWSlot(*tensors)
            _check_matches(slot)
            by_kind[device, param.dtype].append(slot)
        return by_kind

    @staticmethod
    def _update(
        spec: AdamWSpec, slots: list[AdamWSlot], device: torch.device, dtype: torch.dtype
    ) -> None:
        kernels = backends.select(device, dtype) or reference
        steps = [slot.step for slot in slots]
        if spec.found_inf is None:
            torch._foreach_add_(steps, 1)
        else:
            torch._foreach_add_(steps, [(spec.found_inf == 0).float().view(())] * len(steps))
        dense = [slot if all(map(Tensor.is_contiguous, slot)) else _dense(slot) for slot in slots]
        kernels.adamw(spec, dense)
        for slot, copy in zip(slots, dense, strict=True):
            if copy is not slot:
                torch._foreach_copy_([slot.param, *slot[2:4]], [copy.param, *copy[2:4]])
        torch.autograd.graph.increment_version([slot.param for slot in slots])


def _own_shard(x: Tensor) -> Tensor:
    """Of a DTensor, as FSDP2 makes them, the part that this rank holds."""
    return x.to_local() if hasattr(x, "to_local") else x


def _dense(slot: AdamWSlot) -> AdamWSlot:
    return AdamWSlot(*(x.contiguous() for x in slot))


def _check_matches(slot: AdamWSlot) -> None:
    param = slot.param
    shape, dtype, device = param.shape, param.dtype, param.device
    for name, x in ("grad", slot.grad), ("exp_avg", slot.exp_avg), ("exp_avg_sq", slot.exp_avg_sq):
        if x.shape != shape or x.dtype != dtype or x.device != device:
            raise ValueError(
                f"{name} is {list(x.shape)} {x.dtype} on {x.device}, but its parameter is "
                f"{list(shape)} {dtype} on {device}"
            )
