"""How the loop's forward passes and updates are carried out."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ehat_kernels import SlicedAdamW

from ..spaces import Subnet
from ..tasks.collate import Batch
from .config import TrainingConfig


class Steps(Protocol):
    """Batches arrive on the CPU. No method waits for the device."""

    def accumulate(
        self, batch: Batch, subnet: Subnet, weight: float, lr: float, last: bool
    ) -> None:
        """Adds `weight` times the batch's gradient. After the `last` batch, makes the update."""

    def take_loss(self) -> Tensor:
        """The sum of the weighted losses since the previous call."""

    def predict(self, batch: Batch, subnet: Subnet) -> Tensor: ...


def make_optimizer(parameters: Iterable[nn.Parameter], config: TrainingConfig) -> SlicedAdamW:
    trained = [p for p in parameters if p.requires_grad]
    groups: list[dict[str, Any]] = [{"params": trained, "weight_decay": 0.0}]
    if config.weight_decay:  # not on biases and norms
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
    return SlicedAdamW(groups, lr=config.learning_rate, eps=config.adam_epsilon)


def moved(batch: Batch, device: torch.device) -> Batch:
    return {key: value.to(device, non_blocking=True) for key, value in batch.items()}


class EagerSteps:
    """Op by op, with Accelerate in charge of autocast, loss scaling and reduction."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, config: TrainingConfig) -> None:
        self._accelerator, self._max_grad_norm = accelerator, config.max_grad_norm
        optimizer = make_optimizer(model.parameters(), config)
        self._model, self._optimizer = accelerator.prepare(model, optimizer)
        self._loss = torch.zeros((), device=accelerator.device)

    def accumulate(
        self, batch: Batch, subnet: Subnet, weight: float, lr: float, last: bool
    ) -> None:
        accelerator = self._accelerator
        with nullcontext() if last else accelerator.no_sync(self._model):
            loss = (
                self._model(
                    **moved(batch, accelerator.device), subnet=subnet, return_dict=True
                ).loss
                * weight
            )
            accelerator.backward(loss)
        self._loss += loss.detach()
        if not last:
            return
        if self._max_grad_norm:
            accelerator.clip_grad_norm_(self._model.parameters(), self._max_grad_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

    def take_loss(self) -> Tensor:
        loss, self._loss = self._loss, torch.zeros_like(self._loss)
        return loss

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Subnet) -> Tensor:
        return self._model(
            **moved(batch, self._accelerator.device), subnet=subnet, return_dict=True
        ).logits
