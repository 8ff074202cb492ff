"""A training step's passes and update, run op by op: alone, or under Accelerate."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ehat_kernels import SlicedAdamW

from ...distillation.loss import DistillationLoss
from ...models.layers.captured import CapturedOutputs
from ...models.supernet import Supernet, loss_of
from ...spaces import Architecture
from ...types import Batch
from ..checkpoints.snapshot import Snapshot, restore_snapshot, take_snapshot
from ..config import TrainingConfig

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# They would keep the caller's model under autocast for good.
_LEFT_BY_ACCELERATE = ("forward", "_original_forward", "_is_accelerate_prepared")


class StepSettings(NamedTuple):
    """The precision of a step's passes, and the norm to which its gradient is clipped."""

    autocast: torch.dtype | None = None
    max_grad_norm: float = 0.0


def make_optimizer(
    model: nn.Module, config: TrainingConfig, learning_rate_scales: Mapping[str, float]
) -> SlicedAdamW:
    """A group's `lr_scale` is its share of the schedule's rate. Biases and norms do not decay."""
    alike = defaultdict[tuple[float, float], list[Tensor]](list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = config.weight_decay if parameter.dim() > 1 else 0.0
            alike[decay, learning_rate_scales.get(name, 1.0)].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": decay, "lr_scale": scale}
        for (decay, scale), parameters in alike.items()
    ]
    betas = config.adam_beta1, config.adam_beta2
    return SlicedAdamW(groups, lr=config.learning_rate, betas=betas, eps=config.adam_epsilon)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class EagerSteps:
    """The steps of a plain PyTorch loop. All kinds of steps have these public methods, of which
    only `snapshot` waits for the device. Every rank must make every call."""

    def __init__(
        self, model: Supernet, optimizer: torch.optim.Optimizer, settings: StepSettings
    ) -> None:
        self._model, self._optimizer, self._settings = model, optimizer, settings
        is_fp16 = settings.autocast == torch.float16
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=is_fp16)
        self._loss = torch.zeros((), device=model.device)

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        last: bool,
        distillation: DistillationLoss | None = None,
    ) -> None:
        """Adds `weight` times the batch's gradient. After the `last` batch, makes the update."""
        with self._reducing(last):
            captured = distillation.student_outputs() if distillation else None
            loss = loss_of(self._forward(self._model, batch, subnet, captured))
            loss = (distillation(loss, captured) if distillation and captured else loss) * weight
            self._backward(loss)
        self._loss = self._loss.to(loss.device) + loss.detach()
        if last:
            self._update()

    def take_loss(self) -> Tensor:
        """The sum of the weighted losses since the previous call."""
        loss, self._loss = self._loss, torch.zeros_like(self._loss)
        return loss

    def discard_gradient(self) -> None:
        """Forgets the batches since the last update."""
        self._loss.zero_()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def run_teacher(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, distillation: DistillationLoss
    ) -> None:
        """Gives `distillation` the outputs of a pass without dropout or gradients. The `teacher`
        may be the model itself."""
        distillation.teacher = CapturedOutputs(is_teacher=True)
        if teacher is self._model:
            teacher.eval()
        self._forward(teacher, batch, subnet, distillation.teacher)
        if teacher is self._model:
            teacher.train()

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        return dict(self._forward(self._model, batch, subnet, captured=None))

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._model, self._optimizer, self._scaler.state_dict())

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._optimizer, snapshot)
        self._scaler.load_state_dict(self._scaler.state_dict() | snapshot.loss_scaler)

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def _forward(
        self, model: Supernet, batch: Batch, subnet: Architecture, captured: CapturedOutputs | None
    ) -> ModelOutput:
        dtype = self._settings.autocast
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            return model(**batch, subnet=subnet, captured=captured, **model.scoring_options(batch))

    def _backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def _update(self) -> None:
        if max_grad_norm := self._settings.max_grad_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(parameters_of(self._optimizer), max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


class AcceleratedSteps(EagerSteps):
    """Eager steps that leave autocast, loss scaling and the reduction over ranks to Accelerate."""

    def __init__(
        self,
        model: Supernet,
        optimizer: torch.optim.Optimizer,
        settings: StepSettings,
        accelerator: Accelerator,
    ) -> None:
        super().__init__(model, optimizer, settings)
        self._accelerator, self._scaler = accelerator, accelerator.scaler or self._scaler
        before = {name: vars(model)[name] for name in _LEFT_BY_ACCELERATE if name in vars(model)}
        self._wrapped, self._optimizer = self._prepare()
        for name in _LEFT_BY_ACCELERATE:
            model.__dict__.pop(name, None)
        model.__dict__.update(before)

    def _prepare(self) -> tuple[Any, torch.optim.Optimizer]:
        return self._accelerator.prepare(self._model, self._optimizer)

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._accelerator.no_sync(self._wrapped)

    def _forward(
        self, model: Supernet, batch: Batch, subnet: Architecture, captured: CapturedOutputs | None
    ) -> ModelOutput:
        if model is not self._model:  # a teacher, which is not wrapped
            return super()._forward(model, batch, subnet, captured)
        # The model packs a batch on the host. A hook hands it over, since DDP and FSDP would move
        # their arguments to the GPU.
        hook = model.register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | batch), with_kwargs=True
        )
        with hook, self._accelerator.autocast():
            return self._wrapped(subnet=subnet, captured=captured, **model.scoring_options(batch))

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def _update(self) -> None:
        if max_grad_norm := self._settings.max_grad_norm:
            self._accelerator.unscale_gradients(self._optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
