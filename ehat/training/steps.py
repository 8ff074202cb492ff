"""How the loop's forward passes and updates are carried out."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ehat_kernels import SlicedAdamW

from ..models.supernet import Supernet
from ..models.trace import Trace
from ..spaces import Architecture
from ..types import Batch, Record
from .config import TrainingConfig
from .distillation import Lesson
from .snapshot import Snapshot, restore_snapshot, take_snapshot

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# They would keep the caller's model under autocast for good.
_LEFT_BY_ACCELERATE = ("forward", "_original_forward", "_is_accelerate_prepared")


class Steps(Protocol):
    """Batches arrive on the CPU. Only snapshots wait for the device. All ranks make all calls."""

    autocast: torch.dtype | None

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        lr: float,
        last: bool,
        lesson: Lesson | None = None,
    ) -> None:
        """Adds `weight` times the batch's gradient. After the `last` batch, makes the update."""

    def take_loss(self) -> Tensor:
        """The sum of the weighted losses since the previous call."""

    def observe(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, lesson: Lesson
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


class EagerSteps:
    """Op by op, with Accelerate in charge of autocast, loss scaling and reduction."""

    def __init__(self, accelerator: Accelerator, model: Supernet, config: TrainingConfig) -> None:
        self._accelerator, self._model, self._config = accelerator, model, config
        self.autocast = AUTOCAST.get(accelerator.mixed_precision)
        before = dict(vars(model))
        self._wrapped, self._optimizer = self._prepare()
        for name in _LEFT_BY_ACCELERATE:
            model.__dict__.pop(name, None)
            model.__dict__.update({name: before[name]} if name in before else {})
        self._loss = torch.zeros((), device=accelerator.device)

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        lr: float,
        last: bool,
        lesson: Lesson | None = None,
    ) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with self._reducing(last):
            trace = lesson.trace() if lesson else None
            loss = self._forward(batch, subnet, trace)["loss"]
            loss = (lesson.loss(loss, trace) if lesson and trace else loss) * weight
            self._accelerator.backward(loss)
        self._loss += loss.detach()
        if last:
            self._update()

    def take_loss(self) -> Tensor:
        loss, self._loss = self._loss, torch.zeros_like(self._loss)
        return loss

    @torch.no_grad()
    def observe(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, lesson: Lesson
    ) -> None:
        lesson.teacher = trace = Trace(only_teaches=True)
        if teacher is self._model:
            teacher.eval()
            self._forward(batch, subnet, trace)
            teacher.train()
            return
        with torch.autocast(teacher.device.type, self.autocast, self.autocast is not None):
            teacher(**batch, subnet=subnet, trace=trace, **teacher.scoring_options(batch))

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        return dict(self._forward(batch, subnet, None))

    def snapshot(self) -> Snapshot:
        scaler = self._accelerator.scaler
        return take_snapshot(self._model, self._optimizer, scaler.state_dict() if scaler else {})

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._optimizer, snapshot)
        if scaler := self._accelerator.scaler:
            scaler.load_state_dict(scaler.state_dict() | snapshot.loss_scaler)

    def _prepare(self) -> tuple[Any, Any]:
        optimizer = make_optimizer(self._model.parameters(), self._config)
        return self._accelerator.prepare(self._model, optimizer)

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self._accelerator.no_sync(self._wrapped)

    def _forward(self, batch: Batch, subnet: Architecture, trace: Trace | None) -> ModelOutput:
        """The model packs a batch on the host. A hook hands it over, since DDP and FSDP would
        move their arguments to the GPU."""
        hook = self._model.register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | batch), with_kwargs=True
        )
        with hook, self._accelerator.autocast():
            return self._wrapped(subnet=subnet, trace=trace, **self._model.scoring_options(batch))

    def _update(self) -> None:
        if self._config.max_grad_norm:
            self._accelerator.unscale_gradients(self._optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), self._config.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
