"""How a training step's forward passes and updates are carried out."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ehat_kernels import SlicedAdamW

from ...distillation.loss import DistillationLoss
from ...models.layers.captured import CapturedOutputs
from ...models.supernet import Supernet, loss_of
from ...spaces import Architecture
from ...types import Batch, Record
from ..checkpoints.snapshot import Snapshot, restore_snapshot, take_snapshot
from ..config import TrainingConfig

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# They would keep the caller's model under autocast for good.
_LEFT_BY_ACCELERATE = ("forward", "_original_forward", "_is_accelerate_prepared")


class StepSettings(NamedTuple):
    autocast: torch.dtype | None = None
    max_grad_norm: float = 0.0


class Steps(Protocol):
    """Only snapshots wait for the device. All ranks make all calls."""

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        last: bool,
        distillation: DistillationLoss | None = None,
    ) -> None:
        """Adds `weight` times the batch's gradient. After the `last` batch, makes the update."""

    def take_loss(self) -> Tensor:
        """The sum of the weighted losses since the previous call."""

    def discard_gradient(self) -> None:
        """Forgets the batches since the last update."""

    def run_teacher(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, distillation: DistillationLoss
    ) -> None:
        """Gives the lesson a pass without dropout or gradients, of the model or of another one."""

    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]: ...

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot) -> None: ...


def make_optimizer(parameters: Iterable[nn.Parameter], config: TrainingConfig) -> SlicedAdamW:
    trained = [p for p in parameters if p.requires_grad]
    groups: list[Record] = [{"params": trained, "weight_decay": 0.0}]
    if config.weight_decay:  # not on biases and norms
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
    betas = config.adam_beta1, config.adam_beta2
    return SlicedAdamW(groups, config.learning_rate, betas, config.adam_epsilon)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class EagerSteps:
    """A plain PyTorch loop."""

    def __init__(
        self, model: Supernet, optimizer: torch.optim.Optimizer, settings: StepSettings
    ) -> None:
        self._model, self._optimizer, self._settings = model, optimizer, settings
        self._scaler = self._make_scaler()
        self._loss = torch.zeros((), device=model.device)

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        last: bool,
        distillation: DistillationLoss | None = None,
    ) -> None:
        with self._reducing(last):
            captured = distillation.new_capture() if distillation else None
            loss = loss_of(self._forward(batch, subnet, captured))
            loss = (distillation(loss, captured) if distillation and captured else loss) * weight
            self._backward(loss)
        self._loss = self._loss.to(loss.device) + loss.detach()
        if last:
            self._update()

    def take_loss(self) -> Tensor:
        loss, self._loss = self._loss, torch.zeros_like(self._loss)
        return loss

    def discard_gradient(self) -> None:
        self._loss.zero_()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def run_teacher(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, distillation: DistillationLoss
    ) -> None:
        distillation.teacher = captured = CapturedOutputs(is_teacher=True)
        if teacher is self._model:
            teacher.eval()
            self._forward(batch, subnet, captured)
            teacher.train()
        else:
            self._call(teacher, batch, subnet, captured)

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        return dict(self._forward(batch, subnet, None))

    def snapshot(self) -> Snapshot:
        state = self._scaler.state_dict() if self._scaler else {}
        return take_snapshot(self._model, self._optimizer, state)

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._optimizer, snapshot)
        if scaler := self._scaler:
            scaler.load_state_dict(scaler.state_dict() | snapshot.loss_scaler)

    def _make_scaler(self) -> torch.amp.GradScaler | None:
        is_needed = self._settings.autocast == torch.float16
        return torch.amp.GradScaler(self._model.device.type) if is_needed else None

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def _forward(
        self, batch: Batch, subnet: Architecture, captured: CapturedOutputs | None
    ) -> ModelOutput:
        return self._call(self._model, batch, subnet, captured)

    def _call(
        self, model: Supernet, batch: Batch, subnet: Architecture, captured: CapturedOutputs | None
    ) -> ModelOutput:
        dtype = self._settings.autocast
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            return model(**batch, subnet=subnet, captured=captured, **model.scoring_options(batch))

    def _backward(self, loss: Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def _update(self) -> None:
        scaler, optimizer = self._scaler, self._optimizer
        if max_grad_norm := self._settings.max_grad_norm:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters_of(optimizer), max_grad_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()


class AcceleratedSteps(EagerSteps):
    """With Accelerate in charge of autocast, loss scaling and reduction."""

    def __init__(
        self,
        model: Supernet,
        optimizer: torch.optim.Optimizer,
        settings: StepSettings,
        accelerator: Accelerator,
    ) -> None:
        self._accelerator, before = accelerator, dict(vars(model))
        self._wrapped, prepared = self._prepare(model, optimizer, settings)
        for name in _LEFT_BY_ACCELERATE:
            model.__dict__.pop(name, None)
            model.__dict__.update({name: before[name]} if name in before else {})
        super().__init__(model, prepared, settings)

    def _prepare(
        self, model: Supernet, optimizer: torch.optim.Optimizer, settings: StepSettings
    ) -> tuple[Any, Any]:
        return self._accelerator.prepare(model, optimizer)

    def _make_scaler(self) -> torch.amp.GradScaler | None:
        return self._accelerator.scaler

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._accelerator.no_sync(self._wrapped)

    def _forward(
        self, batch: Batch, subnet: Architecture, captured: CapturedOutputs | None
    ) -> ModelOutput:
        """The model packs a batch on the host. A hook hands it over, since DDP and FSDP would
        move their arguments to the GPU."""
        hook = self._model.register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | batch), with_kwargs=True
        )
        with hook, self._accelerator.autocast():
            return self._wrapped(
                subnet=subnet, captured=captured, **self._model.scoring_options(batch)
            )

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def _update(self) -> None:
        if max_grad_norm := self._settings.max_grad_norm:
            self._accelerator.unscale_gradients(self._optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
