"""Steps as graph replays. Sizes are device data, so subnets with the same layers share a graph."""

import warnings
from collections.abc import Hashable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from ..graphs import Recorder, Work
from ..models.supernet import Supernet
from ..models.trace import Trace
from ..spaces import Architecture, Space
from ..tasks.collate import Batch
from .config import TrainingConfig
from .distillation import Lesson
from .flat_update import FlatUpdate
from .snapshot import Snapshot, restore_snapshot, take_snapshot
from .step_inputs import Numbers, StepInputs, numbers_in
from .steps import AUTOCAST, moved


class GraphSteps:
    """Forward and backward are one graph and the update another, so that accumulation and the
    reduction over ranks fit between them. The model is not wrapped: DDP's hooks would not replay.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: Supernet,
        config: TrainingConfig,
        space: Space,
        recorder: Recorder,
    ) -> None:
        device = accelerator.device
        self._accelerator, self._model, self._record = accelerator, model.to(device), recorder
        self._config = config
        self._extremes = [numbers_in(model.sizes_of(one, True)) for one in space.extremes()]
        self.autocast = AUTOCAST.get(accelerator.mixed_precision)
        if accelerator.num_processes > 1:
            broadcast([parameter.detach() for parameter in model.parameters()])
        self._lr, self._loss = (torch.zeros((), device=device) for _ in range(2))
        self._update = FlatUpdate(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            config,
            self._lr,
            scale_loss=self.autocast == torch.float16,
        )
        self._inputs: dict[Hashable, StepInputs] = {}
        self._outputs: dict[StepInputs, dict[str, Tensor]] = {}
        self._graphs: dict[Hashable, Work] = {}
        self._used_by: dict[Hashable, frozenset[int]] = {}  # parameters, by active layers
        self._used: frozenset[int] = frozenset()  # by the batches since the last update
        self._has_warned = False

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        lr: float,
        last: bool,
        lesson: Lesson | None = None,
    ) -> None:
        assert lesson is None, "distillation runs eagerly"
        sizes, config = self._model.sizes_for(subnet), self._config
        numbers = numbers_in(sizes)
        structure = tuple(numbers)
        if inputs := self._inputs_for(batch, numbers, config.per_gpu_train_batch_size):
            inputs.upload(batch, numbers, weight, lr)

            def work() -> None:
                self._lr.copy_(inputs.learning_rate)
                arguments = {**inputs.batch, "num_examples": inputs.num_examples}
                self._add_gradient(
                    arguments, inputs.following(sizes), inputs.loss_weight, structure
                )

            self._replay(("gradient", inputs, structure), work)
        else:
            self._lr.fill_(lr)
            self._add_gradient(moved(batch, self._accelerator.device), sizes, weight, structure)
        self._used |= self._used_by[structure]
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
    def predict(
        self, batch: Batch, subnet: Architecture, trace: Trace | None = None
    ) -> dict[str, Tensor]:
        assert trace is None, "distillation runs eagerly"
        sizes = self._model.sizes_for(subnet)
        numbers = numbers_in(sizes)
        inputs = self._inputs_for(batch, numbers, self._config.per_gpu_eval_batch_size)
        if inputs is None:
            return dict(self._forward(moved(batch, self._accelerator.device), sizes))
        inputs.upload(batch, numbers)
        outputs = self._outputs.setdefault(inputs, {})

        def work() -> None:
            arguments = {**inputs.batch, "num_examples": inputs.num_examples}
            out = self._forward(arguments, inputs.following(sizes))
            for name, value in out.items():
                if name not in outputs:  # in the real run, which precedes the capture
                    outputs[name] = torch.empty_like(value)
                outputs[name].copy_(value)

        self._replay(("outputs", inputs, tuple(numbers)), work)
        count = len(batch["input_ids"])
        return {name: (x[:count] if x.dim() else x).clone() for name, x in outputs.items()}

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._model, self._update.optimizer, self._update.scaler_state())

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._update.optimizer, snapshot)
        self._update.restore_scaler(snapshot.loss_scaler)

    def _replay(self, key: Hashable, work: Work) -> None:
        if key in self._graphs:
            self._graphs[key]()
        else:
            self._graphs[key] = self._record(work)

    def _inputs_for(self, batch: Batch, numbers: Numbers, rows: int) -> StepInputs | None:
        """Where batches are made by tokens, their shapes are rounded up to powers of two."""
        per_token = {k: x for k, x in batch.items() if x.dim() == 2 and not x.is_floating_point()}
        length = min(self._config.max_seq_length, self._model.max_length)
        if self._config.max_tokens:
            shape = len(batch["input_ids"]), max(x.size(1) for x in per_token.values())
            rows, longest = (1 << (size - 1).bit_length() for size in shape)
            length = min(length, longest)
        if (key := (rows, length, *batch)) not in self._inputs:
            layout = {
                name: (
                    (rows, length) if name in per_token else (rows, *values.shape[1:]),
                    torch.float32 if values.is_floating_point() else torch.int32,
                )
                for name, values in batch.items()
            }
            self._inputs[key] = StepInputs(self._extremes, layout, self._accelerator.device)
        obstacle = self._inputs[key].obstacle(batch, numbers)
        if obstacle is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"some steps run without CUDA graphs, because {obstacle}", stacklevel=2)
        return self._inputs[key] if obstacle is None else None

    def _forward(self, arguments: dict[str, Any], sizes: Any) -> Any:
        device, dtype = self._accelerator.device.type, self.autocast
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            return self._model(**arguments, subnet=sizes, **self._model.scoring_options(arguments))

    def _add_gradient(
        self, arguments: dict[str, Any], sizes: Any, weight: float | Tensor, structure: Hashable
    ) -> None:
        loss = self._forward(arguments, sizes).loss * weight
        self._used_by[structure] = self._update.add_gradient(loss)
        self._loss += loss.detach()
