"""Steps as graph replays. Sizes are device data, so subnets with the same layers share a graph."""

import warnings
from collections.abc import Hashable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from ..models.sizes import Sizes
from ..models.supernet import Supernet
from ..spaces import SearchSpace, Subnet
from ..tasks.collate import Batch
from .capture import Recorder, Work
from .config import TrainingConfig
from .flat_update import FlatUpdate
from .step_inputs import StepInputs
from .steps import moved

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class GraphSteps:
    """Forward and backward are one graph and the update another, so that accumulation and the
    reduction over ranks fit between them. The model is not wrapped: DDP's hooks would not replay.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: Supernet,
        config: TrainingConfig,
        space: SearchSpace,
        recorder: Recorder,
    ) -> None:
        device, outputs = accelerator.device, model.config.num_labels
        self._accelerator, self._model, self._record = accelerator, model.to(device), recorder
        self._autocast = _AUTOCAST.get(accelerator.mixed_precision)
        if accelerator.num_processes > 1:
            broadcast([parameter.detach() for parameter in model.parameters()])
        length = min(config.max_seq_length, model.body.max_length)
        self._train, self._eval = (
            StepInputs(space, (size, length), outputs == 1, device)
            for size in (config.per_gpu_train_batch_size, config.per_gpu_eval_batch_size)
        )
        self._update = FlatUpdate(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            config,
            self._train.learning_rate,
            scale_loss=self._autocast == torch.float16,
        )
        self._loss = torch.zeros((), device=device)
        self._logits = torch.zeros(config.per_gpu_eval_batch_size, outputs, device=device)
        self._graphs: dict[Hashable, Work] = {}
        self._used_by: dict[tuple[int, ...], frozenset[int]] = {}  # parameters, by active layers
        self._used: frozenset[int] = frozenset()  # by the batches since the last update
        self._has_warned = False

    def accumulate(
        self, batch: Batch, subnet: Subnet, weight: float, lr: float, last: bool
    ) -> None:
        inputs, sizes = self._train, self._model._sizes(subnet)
        layers = tuple(sizes.layers)
        if self._fits(inputs, batch, sizes):
            inputs.upload(batch, sizes, weight, lr)
            dropout = self._model.training and any(self._model.body.dropout_rates())
            self._replay(
                ("gradient", layers, dropout),
                lambda: self._add_gradient(
                    {**inputs.tokens, "labels": inputs.labels, "num_examples": inputs.num_examples},
                    inputs.device_sizes(layers, dropout),
                    inputs.loss_weight,
                ),
            )
        else:
            inputs.learning_rate.fill_(lr)
            self._add_gradient(moved(batch, self._accelerator.device), sizes, weight)
        self._used |= self._used_by[layers]
        if not last:
            return
        if self._accelerator.num_processes > 1:
            self._update.buffer.copy_(self._accelerator.reduce(self._update.buffer, "mean"))
        # AdamW skips the tensors of unused layers, so each set of them has its own small graph.
        used, self._used = self._used, frozenset()
        self._replay(("update", used), lambda: self._update.apply(used))

    def take_loss(self) -> Tensor:
        loss = self._loss.clone()
        self._loss.zero_()
        return loss

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Subnet) -> Tensor:
        inputs, sizes = self._eval, self._model._sizes(subnet)
        if not self._fits(inputs, batch, sizes):
            return self._forward(moved(batch, self._accelerator.device), sizes).logits
        inputs.upload(batch, sizes)
        layers = tuple(sizes.layers)

        def work() -> None:
            out = self._forward(inputs.tokens, inputs.device_sizes(layers, with_dropout=False))
            self._logits.copy_(out.logits)

        self._replay(("logits", layers), work)
        return self._logits[: len(batch["input_ids"])].clone()

    def _replay(self, key: Hashable, work: Work) -> None:
        if key in self._graphs:
            self._graphs[key]()
        else:
            self._graphs[key] = self._record(work)

    def _fits(self, inputs: StepInputs, batch: Batch, sizes: Sizes) -> bool:
        obstacle = inputs.obstacle(batch, sizes)
        if obstacle is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"some steps run without CUDA graphs, because {obstacle}", stacklevel=2)
        return obstacle is None

    def _forward(self, arguments: dict[str, Any], sizes: Sizes) -> Any:
        device, dtype = self._accelerator.device.type, self._autocast
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            return self._model(**arguments, subnet=sizes, return_dict=True)

    def _add_gradient(
        self, arguments: dict[str, Any], sizes: Sizes, weight: float | Tensor
    ) -> None:
        loss = self._forward(arguments, sizes).loss * weight
        self._used_by[tuple(sizes.layers)] = self._update.add_gradient(loss)
        self._loss += loss.detach()
