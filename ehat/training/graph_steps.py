"""Steps as graph replays. Sizes are device data, so subnets with the same layers share a graph."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import cache

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor
from torch.func import functional_call
from transformers.utils import ModelOutput

from ..graphs import Recorder
from ..models.sizes import ModelSizes
from ..models.supernet import Supernet
from ..models.trace import Trace
from ..spaces import Architecture, Space
from ..types import Batch, Record
from .config import TrainingConfig
from .distillation import Lesson, keep_trace
from .flat_update import FlatUpdate
from .graph_cache import GraphCache
from .snapshot import Snapshot, restore_snapshot, take_snapshot
from .step_inputs import Numbers, StepInputs, capacities, fixed_on_device, numbers_in
from .steps import AUTOCAST

_PROBED_SCALE = 128.0  # of an fp16 loss: clear of both underflow and overflow


class GraphSteps:
    """Forward and backward are one graph and the update another, so that accumulation and the
    reduction over ranks fit between them. The model is not wrapped: DDP's hooks would not replay.

    Passes run eagerly while `replays` is off, and once a capture has failed.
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
        self._accelerator, self._model, self._config = accelerator, model.to(device), config
        self._extremes = [numbers_in(model.sizes_of(one, True)) for one in space.extremes()]
        self.autocast, self.replays = AUTOCAST.get(accelerator.mixed_precision), True
        if accelerator.num_processes > 1:
            broadcast([parameter.detach() for parameter in model.parameters()])
        self._lr, self._loss = (torch.zeros((), device=device) for _ in range(2))
        self._update = FlatUpdate(model, config, self._lr, self.autocast == torch.float16)
        self._graphs = GraphCache(recorder)
        self._inputs: dict[Hashable, StepInputs] = {}
        self._outputs: dict[StepInputs, dict[str, Tensor]] = {}
        self._taught: dict[StepInputs, Trace] = {}  # where a teacher's graph leaves its trace
        self._fixed_sizes = cache(fixed_on_device)
        self._used_by: dict[Hashable, frozenset[int]] = {}  # parameters, by active layers
        self._used: frozenset[int] = frozenset()  # by the batches since the last update
        self._has_warned = False

    @property
    def has_graphs(self) -> bool:
        return not self._graphs.has_failed

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        lr: float,
        last: bool,
        lesson: Lesson | None = None,
    ) -> None:
        sizes = self._model.sizes_for(subnet)
        self._pass(batch, sizes, sizes, weight, lr, lesson)
        if not last:
            return
        if self._accelerator.num_processes > 1:
            self._update.buffer.copy_(self._accelerator.reduce(self._update.buffer, "mean"))
        # AdamW skips the tensors of unused layers, so each set of them has its own small graph.
        used, self._used = self._used, frozenset()
        self._graphs.run_small(("update", used), lambda: self._update.apply(used))

    def probe(self, batch: Batch, subnet: Architecture) -> None:
        """Adds a gradient without dropout. The graph is the one that trains, with rates of 0."""
        weight = min(_PROBED_SCALE / float(self._update.loss_scale), 1.0)
        structure, sizes = (self._model.sizes_of(subnet, drops) for drops in (True, False))
        self._pass(batch, structure, sizes, weight, 0.0, None)

    def take_gradient(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the gradients since the last update, which so will not see them."""
        taken = self._loss.clone(), self._update.copy_gradients()
        self.discard_gradient()
        return taken

    def discard_gradient(self) -> None:
        """Allocates nothing, so it works when memory has run out."""
        self._used = frozenset()
        self._loss.zero_()
        self._update.buffer.zero_()

    def take_loss(self) -> Tensor:
        loss = self._loss.clone()
        self._loss.zero_()
        return loss

    @torch.no_grad()
    def observe(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, lesson: Lesson
    ) -> None:
        sizes, is_own = teacher.sizes_of(subnet, False), teacher is self._model
        numbers = numbers_in(sizes) if is_own else {}
        inputs = self._inputs_for(batch, [numbers], lesson, teacher.max_length)
        if inputs is None:
            lesson.teacher = Trace(only_teaches=True)
            self._forward(teacher, batch, sizes, lesson.teacher)
            return
        inputs.upload(batch, numbers)
        lesson.teacher = taught = self._taught.setdefault(inputs, Trace())
        own = inputs.following(sizes) if is_own else self._fixed_sizes(teacher, subnet)

        def work() -> None:
            self._forward(teacher, inputs.arguments, own, trace := Trace(only_teaches=True))
            keep_trace(trace, taught)

        self._graphs.run(("observe", inputs), numbers, work)

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        sizes = self._model.sizes_for(subnet)
        numbers = numbers_in(sizes)
        inputs = self._inputs_for(batch, [numbers], is_scoring=True)
        if inputs is None:
            return dict(self._forward(self._model, batch, sizes))
        inputs.upload(batch, numbers)
        outputs = self._outputs.setdefault(inputs, {})

        def work() -> None:
            out = self._forward(self._model, inputs.arguments, inputs.following(sizes))
            for name, value in out.items():
                if name not in outputs:  # in the real run, which precedes the capture
                    outputs[name] = torch.empty_like(value)
                outputs[name].copy_(value)

        self._graphs.run(("outputs", inputs), numbers, work)
        count = len(batch["input_ids"])
        return {name: (x[:count] if x.dim() else x).clone() for name, x in outputs.items()}

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._model, self._update.optimizer, self._update.scaler_state())

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._update.optimizer, snapshot)
        self._update.restore_scaler(snapshot.loss_scaler)

    def _pass(
        self,
        batch: Batch,
        structure: ModelSizes,
        sizes: ModelSizes,
        weight: float,
        lr: float,
        lesson: Lesson | None,
    ) -> None:
        """`structure` says which of the `sizes` a graph reads."""
        slots = numbers_in(structure)
        layers, inputs = tuple(slots), self._inputs_for(batch, [slots], lesson)
        if inputs is None:
            self._lr.fill_(lr)
            self._add_gradient(layers, batch, sizes, weight, lesson, is_graph=False)
        else:
            numbers = slots if sizes is structure else numbers_in(sizes)
            inputs.upload(batch, numbers, weight, lr, None if lesson is None else lesson.targets)
            role = "alone" if lesson is None else "teach" if lesson.teacher is None else "learn"
            taught = self._taught.setdefault(inputs, Trace())

            def work() -> None:
                self._lr.copy_(inputs.learning_rate)
                teacher = taught if role == "learn" else None
                own = lesson and Lesson(self._config, inputs.targets, teacher)
                on_device = inputs.arguments, inputs.following(structure), inputs.loss_weight
                self._add_gradient(layers, *on_device, own, is_graph=True)
                if own is not None and own.teacher is not None and role == "teach":
                    keep_trace(own.teacher, taught)

            self._graphs.run((role, inputs), slots, work)
            if lesson is not None:
                lesson.teacher = taught
        self._used |= self._used_by[layers]

    def _inputs_for(
        self,
        batch: Batch,
        subnets: Iterable[Numbers],
        lesson: Lesson | None = None,
        max_length: int | None = None,
        is_scoring: bool = False,
    ) -> StepInputs | None:
        """None for an eager pass. A lesson's passes are all replayed or all eager, since the two
        lay out their rows differently."""
        if lesson is not None and lesson.teacher is not None:
            return next((own for own, kept in self._taught.items() if kept is lesson.teacher), None)
        if not (self.replays and self.has_graphs):
            return None
        if lesson is not None:
            subnets = [*subnets, *(numbers_in(self._model.sizes_for(s)) for s in lesson.subnets)]
        longest = min(self._model.max_length, max_length or self._model.max_length)
        layout = capacities(batch, self._config, longest, is_scoring)
        if (key := tuple(layout.items())) not in self._inputs:
            self._inputs[key] = StepInputs(self._extremes, layout, self._accelerator.device)
        obstacle = self._inputs[key].obstacle(batch, subnets)
        if obstacle is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"some steps run without CUDA graphs, because {obstacle}", stacklevel=2)
        return self._inputs[key] if obstacle is None else None

    def _forward(
        self,
        model: Callable[..., ModelOutput],
        arguments: Record,
        sizes: ModelSizes,
        trace: Trace | None = None,
    ) -> ModelOutput:
        device, dtype = self._accelerator.device.type, self.autocast
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            options = self._model.scoring_options(arguments)
            return model(**arguments, subnet=sizes, trace=trace, **options)

    def _add_gradient(
        self,
        layers: Hashable,
        arguments: Record,
        sizes: ModelSizes,
        weight: float | Tensor,
        lesson: Lesson | None,
        is_graph: bool,
    ) -> None:
        def on_aliases(**keywords: object) -> ModelOutput:
            return functional_call(self._model, self._update.aliases, (), keywords)

        trace = lesson.trace() if lesson else None
        model = on_aliases if is_graph else self._model
        loss = _loss_of(self._forward(model, arguments, sizes, trace))
        loss = (lesson.loss(loss, trace) if lesson and trace else loss) * weight
        self._used_by[layers] = self._update.add_gradient(loss, is_graph)
        self._loss += loss.detach()


def _loss_of(out: ModelOutput) -> Tensor:
    """An embedder's single texts have none without a lesson, but a trial needs some gradient."""
    if "loss" in out:
        return out["loss"]
    vectors = out["embeddings"]
    return (vectors * torch.arange(vectors.size(1), device=vectors.device).cos()).square().sum()
