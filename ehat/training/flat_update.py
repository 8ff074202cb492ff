"""Gradients in one flat buffer, and the update that consumes them without a host read."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from ..types import Record
from .config import TrainingConfig
from .steps import make_optimizer

# GradScaler's defaults
_INITIAL_SCALE, _GROWTH, _BACKOFF, _GROWTH_INTERVAL = 65536.0, 2.0, 0.5, 2000


class FlatUpdate:
    """A graph runs on `aliases` of the parameters. The linear kernels add their gradients
    straight into the buffer. And no autograd graph that the user has kept, from another stream,
    can hang on to them and abort the capture."""

    def __init__(
        self, model: nn.Module, config: TrainingConfig, lr: Tensor, scale_loss: bool
    ) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parameters = parameters = list(trained.values())
        self._max_grad_norm = config.max_grad_norm
        self.optimizer = make_optimizer(parameters, config)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        lengths = [-(-p.numel() // 8) * 8 for p in parameters]  # each starts on 16 bytes
        self.buffer = parameters[0].new_zeros(sum(lengths))
        pieces = zip(self.buffer.split(lengths), parameters, strict=True)
        self._grads = [piece[: p.numel()].view_as(p) for piece, p in pieces]
        self.aliases = {name: p.detach().requires_grad_() for name, p in trained.items()}
        for alias, grad in zip(self.aliases.values(), self._grads, strict=True):
            vars(alias)["_grad_sum"] = grad if alias.is_contiguous() else None
        self._scales_loss = scale_loss
        self.loss_scale = torch.full((), _INITIAL_SCALE if scale_loss else 1.0, device=lr.device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=lr.device)

    def scaler_state(self) -> Record:
        """Under the names that `GradScaler` uses."""
        state = {"scale": float(self.loss_scale), "_growth_tracker": int(self._good_steps)}
        return state if self._scales_loss else {}

    def restore_scaler(self, state: Record) -> None:
        if self._scales_loss and state:
            self.loss_scale.fill_(state["scale"])
            self._good_steps.fill_(state.get("_growth_tracker", 0))

    def add_gradient(self, loss: Tensor, of_aliases: bool) -> frozenset[int]:
        """Adds to the buffer, and returns the numbers of the parameters that the loss uses."""
        leaves = list(self.aliases.values() if of_aliases else self._parameters)
        for leaf in leaves:
            vars(leaf).pop("_grad_added", None)
        grads = torch.autograd.grad(loss * self.loss_scale, leaves, allow_unused=True)
        given = [number for number, grad in enumerate(grads) if grad is not None]
        if given:
            torch._foreach_add_([self._grads[i] for i in given], [grads[i] for i in given])
        return frozenset(given) | {
            i for i, leaf in enumerate(leaves) if "_grad_added" in vars(leaf)
        }

    def copy_gradients(self) -> dict[str, Tensor]:
        return {name: grad.clone() for name, grad in zip(self.aliases, self._grads, strict=True)}

    def apply(self, used: Collection[int]) -> None:
        """Clips, updates the used parameters unless the gradient overflowed, and zeroes it."""
        for number, (parameter, grad) in enumerate(zip(self._parameters, self._grads, strict=True)):
            parameter.grad = grad if number in used else None
        if self._scales_loss or self._max_grad_norm:
            norm = torch.linalg.vector_norm(self.buffer, dtype=torch.float32) / self.loss_scale
            excess = (
                ((norm + 1e-6) / self._max_grad_norm).clamp(min=1) if self._max_grad_norm else 1
            )
            found_inf = (~norm.isfinite()).float()
            vars(self.optimizer).update(grad_scale=self.loss_scale * excess, found_inf=found_inf)
        self.optimizer.step()
        if self._scales_loss:
            torch._amp_update_scale_(
                self.loss_scale, self._good_steps, found_inf, _GROWTH, _BACKOFF, _GROWTH_INTERVAL
            )
        self.buffer.zero_()
        self.optimizer.zero_grad()
