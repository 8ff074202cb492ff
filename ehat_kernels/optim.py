"""A fused AdamW, which updates the weights in one pass over memory."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import backends
from .backends import reference
from .backends.interface import AdamWSpec, AdamWTensors
from .ops.base.autograd import opaque

_KIND, _STATE = attrgetter("device", "dtype"), ("exp_avg", "exp_avg_sq", "step")
_LAYOUT = attrgetter("shape", "device", "dtype")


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
    def step(self, closure: Callable[[], Any] | None = None, *, zero_grads: bool = False) -> Any:
        """`zero_grads` leaves zeros in the gradients. A GPU writes them in the same pass."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Everything is checked before anything changes.
        batches = [(group, batch) for group in self.param_groups for batch in self._tensors(group)]
        for group, tensors in batches:
            self._update(self._spec(group, tensors.params[0].device, zero_grads), tensors)
        return loss

    def _spec(self, group: dict[str, Any], device: torch.device, zero_grads: bool) -> AdamWSpec:
        def on_device(value: Tensor) -> Tensor:
            return _local_shard(value).to(device, torch.float32)

        # GradScaler sets these two for the duration of a step.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        lr = group["lr"]
        return AdamWSpec(
            lr=on_device(lr) if isinstance(lr, Tensor) else float(lr),
            betas=(float(group["betas"][0]), float(group["betas"][1])),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            active_only=group.get("active_only", self.defaults["active_only"]),
            grad_scale=on_device(scale) if isinstance(scale, Tensor) else scale,
            found_inf=on_device(found_inf) if isinstance(found_inf, Tensor) else found_inf,
            zero_grads=zero_grads,
        )

    def _tensors(self, group: dict[str, Any]) -> list[AdamWTensors]:
        """By device and dtype. A GPU waits for this, so it works on whole lists."""
        for option in "amsgrad", "maximize":
            if group.get(option):
                raise ValueError(f"SlicedAdamW does not implement {option}=True")
        by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for param in group["params"]:
            if param.grad is not None:
                by_kind.setdefault(_KIND(param), []).append(param)
        return [self._checked(params, *kind) for kind, params in by_kind.items()]

    def _checked(
        self, params: list[Tensor], device: torch.device, dtype: torch.dtype
    ) -> AdamWTensors:
        grads = [*map(attrgetter("grad"), params)]
        if dtype.is_complex or any(map(attrgetter("is_sparse"), grads)):
            raise TypeError("SlicedAdamW needs real parameters with dense gradients")
        states = [*map(self.state.__getitem__, params)]
        for param, state in zip(params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["exp_avg"] = torch.zeros_like(param)
                state["exp_avg_sq"] = torch.zeros_like(param)
        steps = [*map(itemgetter("step"), states)]
        if {*map(type, steps)} != {Tensor} or {*map(_KIND, steps)} != {(device, torch.float32)}:
            for state in states:  # as torch's optimizer may have stored them
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=device)
        columns = [params, grads, *([*map(itemgetter(name), states)] for name in _STATE)]
        if not {*map(type, params)} <= {Tensor, torch.nn.Parameter}:
            columns = [[*map(_local_shard, column)] for column in columns]
        layouts = [*map(_LAYOUT, columns[0])]
        for name, column in zip(("grad", *_STATE), columns[1:4], strict=False):
            if [*map(_LAYOUT, column)] != layouts:
                _name_the_mismatch(name, column, columns[0])
        return AdamWTensors(*columns)

    @staticmethod
    def _update(spec: AdamWSpec, tensors: AdamWTensors) -> None:
        kernels = backends.select(*_KIND(tensors.params[0]))
        adamw = kernels.adamw if kernels else reference.adamw
        if is_dense := all(map(Tensor.is_contiguous, chain(*tensors[:4]))):
            adamw(spec, tensors)
        else:
            dense = AdamWTensors(*([*map(Tensor.contiguous, column)] for column in tensors))
            adamw(spec, dense)
            for column in 0, 2, 3:
                torch._foreach_copy_(tensors[column], dense[column])
        if spec.zero_grads and not (is_dense and kernels and kernels.adamw_zeroes_grads):
            torch._foreach_zero_(tensors.grads)
        torch.autograd.graph.increment_version(tensors.params)


def _local_shard(x: Tensor) -> Tensor:
    """The part of a DTensor, as FSDP2 makes them, that this rank holds."""
    return x.to_local() if hasattr(x, "to_local") else x


def _name_the_mismatch(name: str, column: list[Tensor], params: list[Tensor]) -> None:
    for x, param in zip(column, params, strict=True):
        if (x.shape, _KIND(x)) != (param.shape, _KIND(param)):
            raise ValueError(
                f"{name} is {list(x.shape)} {x.dtype} on {x.device}, but its parameter is "
                f"{list(param.shape)} {param.dtype} on {param.device}"
            )
