"""A GPU's steps, on either tier. Sizes are device data, so subnets with the same layers share a
graph."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import chain
from operator import attrgetter

import torch
from accelerate.utils import broadcast
from torch import Tensor
from torch.func import functional_call
from transformers.utils import ModelOutput

from ... import graphs
from ...distillation.loss import DistillationLoss, copy_captured
from ...models.layers.captured import CapturedOutputs
from ...models.layers.hooks import has_hooks, is_hooked
from ...models.layers.sizes import ModelSizes
from ...models.supernet import Supernet, loss_of
from ...ranks import Ranks
from ...spaces import Architecture, Space
from ...types import Batch, Record
from ..checkpoints.snapshot import Snapshot, restore_snapshot, take_snapshot
from .eager import StepSettings
from .flat_update import FlatUpdate
from .graph_cache import GraphCache
from .graph_inputs import Capacity, Numbers, StepInputs, fixed_on_device, layout_of, numbers_in

_PROBED_SCALE = 128.0  # of an fp16 loss: clear of both underflow and overflow


class GraphSteps:
    """A GPU's steps on both tiers, with the methods of `EagerSteps`.

    On the replay tier, forward and backward are one CUDA graph and the update another, so that
    accumulation and the reduction over ranks fit between them. The model is not wrapped: DDP's
    hooks would not replay. Passes run eagerly on the library tier, where `replays` is off, and
    wherever nothing can be captured.
    """

    def __init__(
        self,
        model: Supernet,
        optimizer: torch.optim.Optimizer,
        settings: StepSettings,
        space: Space,
        capacity: Capacity,
        ranks: Ranks,
    ) -> None:
        self._model, self._capacity = model, capacity
        self._extremes = [
            numbers_in(model.sizes_of(subnet, with_dropout=True)) for subnet in space.extremes()
        ]
        self.autocast, self.replays = settings.autocast, True
        if ranks.world_size > 1:
            broadcast([parameter.detach() for parameter in model.parameters()])
        self._loss = torch.zeros((), device=model.device)
        self._update = FlatUpdate(model, optimizer, settings, ranks)
        self._graphs = GraphCache(graphs.recorder_on(model.device))
        self._inputs: dict[Hashable, StepInputs] = {}
        # Graphs leave their results here, outside their pool.
        self._outputs = defaultdict[StepInputs, dict[str, Tensor]](dict)
        self._teacher_outputs = defaultdict[StepInputs, CapturedOutputs](CapturedOutputs)
        self._fixed_sizes = cache(fixed_on_device)
        self._used_by: dict[Hashable, frozenset[int]] = {}  # parameters, by graph
        self._used: frozenset[int] = frozenset()  # by the batches since the last update
        self._has_cast = self._has_warned = False
        self._modules, self._layers = [*model.modules()], model.blocks()
        self._parameters = [*model.parameters()]
        tables = (table for m in self._modules for table in (m._modules, m._parameters))
        self._members: list[Record] = [table for table in tables if table]
        self._made_for = self._fingerprint()

    @property
    def has_graphs(self) -> bool:
        return not self._graphs.is_off

    def use_graphs(self, wanted: bool) -> None:
        """Settles for good whether to replay, so that a trial's graphs give their memory back."""
        self.replays = True
        if not wanted:
            self._graphs.turn_off()

    def is_outdated(self) -> bool:
        """Whether a weight, a hook or the optimizer's state is no longer what it was made for."""
        return not self._update.has_its_state() or self._fingerprint() != self._made_for

    def _fingerprint(self) -> list[object]:
        """All that the graphs rely on. Each replay waits for this, so it works on whole lists."""
        members = [*chain.from_iterable(map(dict.values, self._members))]
        parameters = self._parameters
        return [
            [len(group["params"]) for group in self._update.optimizer.param_groups],
            [layer.gradient_checkpointing for layer in self._layers],
            any(map(is_hooked, self._modules)) or any(map(has_hooks, parameters)),
            [*map(id, members), *map(Tensor.data_ptr, parameters)],
            [*map(attrgetter("requires_grad"), parameters)],
        ]

    def accumulate(
        self,
        batch: Batch,
        subnet: Architecture,
        weight: float,
        last: bool,
        distillation: DistillationLoss | None = None,
    ) -> None:
        sizes = self._model.sizes_for(subnet)
        self._pass(batch, sizes, weight, distillation, last=last)
        if not last:
            return
        update = self._update
        used, self._used, self._has_cast = update.reduce(self._used), frozenset(), False
        if self.replays and self.has_graphs and update.can_capture():
            update.upload_rates()
            # AdamW skips the tensors of unused layers, so each set of them gets a small graph.
            self._graphs.run_small(("update", used), lambda: update.apply_at_uploaded_rates(used))
        else:
            update.apply(used)

    def obstacle(self, batch: Batch) -> str | None:
        """Why this batch could never be replayed, if so."""
        return self._model.input_format.irregularity(batch, self._model.label_names)

    def probe(self, batch: Batch, subnet: Architecture) -> None:
        """Adds a gradient without dropout. The graph is the one that trains, with rates of 0."""
        weight = min(_PROBED_SCALE / float(self._update.loss_scale), 1.0)
        structure, sizes = (self._model.sizes_of(subnet, drops) for drops in (True, False))
        read_loss = self._model.probe_loss(batch)
        self._pass(batch, sizes, weight, structure=structure, read_loss=read_loss)

    def take_gradient(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and the gradients since the last update, which so will not see them."""
        taken = self._loss.clone(), self._update.copy_gradients()
        self.discard_gradient()
        return taken

    def discard_gradient(self) -> None:
        """Forgets the update in hand. It allocates nothing, so it works when memory has run out."""
        self._used, self._has_cast = frozenset(), False
        self._loss.zero_()
        self._update.buffer.zero_()

    def take_loss(self) -> Tensor:
        loss = self._loss.clone()
        self._loss.zero_()
        return loss

    @torch.no_grad()
    def run_teacher(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, distillation: DistillationLoss
    ) -> None:
        sizes, is_model = teacher.sizes_of(subnet, with_dropout=False), teacher is self._model
        numbers = numbers_in(sizes) if is_model else {}
        inputs = self._inputs_for(batch, numbers, distillation, max_length=teacher.max_length)
        self._cast_weights()

        def forward(arguments: Record, sizes: ModelSizes) -> CapturedOutputs:
            captured = CapturedOutputs(is_teacher=True)
            with self._update.lending():
                self._forward(teacher, arguments, sizes, captured)
            return captured

        if inputs is None:
            distillation.teacher = forward(batch, sizes)
            return
        inputs.upload(batch, numbers)
        distillation.teacher = kept = self._teacher_outputs[inputs]
        on_device = inputs.following(sizes) if is_model else self._fixed_sizes(teacher, subnet)

        def work() -> None:
            copy_captured(forward(inputs.arguments, on_device), kept)

        self._graphs.run(("run_teacher", inputs), numbers, work)

    @torch.no_grad()
    def predict(self, batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        sizes = self._model.sizes_for(subnet)
        numbers = numbers_in(sizes)
        inputs = self._inputs_for(batch, numbers, is_scoring=True)
        if inputs is None:
            return dict(self._forward(self._model, batch, sizes))
        inputs.upload(batch, numbers)
        outputs = self._outputs[inputs]

        def work() -> None:
            out = self._forward(self._model, inputs.arguments, inputs.following(sizes))
            for name, value in out.items():
                if name not in outputs:  # in the real run, which precedes the capture
                    outputs[name] = torch.empty_like(value)
                outputs[name].copy_(value)

        self._graphs.run(("outputs", inputs), numbers, work)
        count = len(batch[self._model.main_input_name])
        return {name: (x[:count] if x.dim() else x).clone() for name, x in outputs.items()}

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._model, self._update.optimizer, self._update.scaler_state())

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self._model, self._update.optimizer, snapshot)
        self._update.restore_scaler(snapshot.loss_scaler)
        self._has_cast = False

    def _cast_weights(self) -> None:
        if not self._has_cast:
            self._update.cast_weights()
        self._has_cast = True

    def _pass(
        self,
        batch: Batch,
        sizes: ModelSizes,
        weight: float,
        distillation: DistillationLoss | None = None,
        *,
        structure: ModelSizes | None = None,
        read_loss: Callable[[ModelOutput], Tensor] = loss_of,
        last: bool = False,
    ) -> None:
        """Runs forward and backward. `structure` says which of the `sizes` a graph reads."""
        structure = structure or sizes
        slots = numbers_in(structure) if self.replays and self.has_graphs else {}
        inputs = self._inputs_for(batch, slots, distillation)
        add_gradient = partial(self._add_gradient, read_loss=read_loss)
        self._cast_weights()
        if inputs is None:
            self._used |= add_gradient(batch, sizes, weight, distillation, reduces=last)
            return
        role, targets = "alone", None
        if distillation is not None:
            role, targets = "student" if distillation.teacher else "teacher", distillation.targets
        inputs.upload(batch, slots if sizes is structure else numbers_in(sizes), weight, targets)
        kind, kept = (role, inputs, read_loss), self._teacher_outputs[inputs]
        key = kind, *slots

        def work() -> None:
            teacher = kept if role == "student" else None
            loss = distillation and DistillationLoss(distillation.settings, inputs.targets, teacher)
            on_device = inputs.arguments, inputs.following(structure), inputs.loss_weight
            self._used_by[key] = add_gradient(*on_device, loss, is_graph=True)
            if role == "teacher" and loss and loss.teacher:
                copy_captured(loss.teacher, kept)

        self._graphs.run(kind, slots, work)
        if distillation is not None:
            distillation.teacher = kept
        self._used |= self._used_by[key]

    def _inputs_for(
        self,
        batch: Batch,
        numbers: Numbers,
        distillation: DistillationLoss | None = None,
        max_length: int | None = None,
        is_scoring: bool = False,
    ) -> StepInputs | None:
        """The graph's buffer, or None for an eager pass. The passes of one distillation are all
        replayed or all eager, since the two lay out their rows differently."""
        if distillation is not None and distillation.teacher is not None:
            pairs = self._teacher_outputs.items()
            return next((inputs for inputs, kept in pairs if kept is distillation.teacher), None)
        if not (self.replays and self.has_graphs):
            return None
        students = distillation.subnets if distillation else ()
        subnets = [numbers, *(numbers_in(self._model.sizes_for(student)) for student in students)]
        inputs = None
        if (obstacle := self.obstacle(batch)) is None:
            longest = min(self._model.max_length, max_length or self._model.max_length)
            layout = layout_of(batch, self._model, partial(self._capacity, is_scoring), longest)
            if (key := tuple(layout.items())) not in self._inputs:
                self._inputs[key] = StepInputs(self._extremes, layout, self._model.device)
            inputs = self._inputs[key]
            obstacle = inputs.obstacle(batch, subnets)
        if obstacle is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"some steps run without CUDA graphs, because {obstacle}", stacklevel=2)
        return inputs if obstacle is None else None

    def _forward(
        self,
        model: Callable[..., ModelOutput],
        arguments: Record,
        sizes: ModelSizes,
        captured: CapturedOutputs | None = None,
    ) -> ModelOutput:
        device, dtype = self._model.device.type, self.autocast
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            options = self._model.scoring_options(arguments)
            return model(**arguments, subnet=sizes, captured=captured, **options)

    def _add_gradient(
        self,
        arguments: Record,
        sizes: ModelSizes,
        weight: float | Tensor,
        distillation: DistillationLoss | None,
        *,
        read_loss: Callable[[ModelOutput], Tensor],
        is_graph: bool = False,
        reduces: bool = False,
    ) -> frozenset[int]:
        captured = distillation.student_outputs() if distillation else None
        model = self._on_aliases if is_graph else self._model
        with self._update.lending():
            loss = read_loss(self._forward(model, arguments, sizes, captured))
            loss = (distillation(loss, captured) if distillation and captured else loss) * weight
            used = self._update.add_gradient(loss, of_aliases=is_graph, reduces=reduces)
        self._loss += loss.detach()
        return used

    def _on_aliases(self, **keywords: object) -> ModelOutput:
        return functional_call(self._model, self._update.aliases, (), keywords)
