"""A subnet's loss when it also learns from a teacher's outputs and hidden states."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ehat_kernels import Size

from ..data.examples import Dataset
from ..errors import InputError
from ..models.labels import precise
from ..models.layers.captured import CapturedOutputs, HiddenState
from ..models.layers.packing import placed
from ..models.single_stack import SingleStackSupernet
from ..models.supernet import ROTATION_KEY, Supernet
from ..spaces import Architecture
from ..training.config import TrainingConfig


class DistillationLoss:
    """Serves one batch and its `subnets`. Unless it has a teacher's trace, the first pass teaches.
    `targets` counts each sequence's terms in the labels' loss."""

    def __init__(
        self,
        config: TrainingConfig,
        targets: Tensor,
        teacher: CapturedOutputs | None = None,
        subnets: Sequence[Architecture] = (),
    ) -> None:
        self.config, self.targets, self.teacher, self.subnets = config, targets, teacher, subnets

    def captured(self) -> CapturedOutputs:
        """For a pass that trains."""
        if self.teacher is None or (words := self.teacher.words) is None:
            return CapturedOutputs()
        share, temperature = self.config.distill_weight, self.config.distill_temperature
        return CapturedOutputs(words._replace(share=share, temperature=temperature))

    def loss(self, label_loss: Tensor, student: CapturedOutputs) -> Tensor:
        config, teacher = self.config, self.teacher
        if teacher is None:
            self.teacher = student
            return label_loss
        loss, pairs = label_loss, zip(student.outputs, teacher.outputs, strict=True)
        if student.taught is None:  # or else the head has done this
            outputs = sum(
                self._output_gap(own, taught.detach(), used) for (own, used), (taught, _) in pairs
            )
            loss = (1 - config.distill_weight) * label_loss + config.distill_weight * outputs
        if not config.distill_hidden_weight:
            return loss
        # As in the labels' loss, so that it does not matter how an update is cut into batches.
        shares = placed(self.targets / self.targets.sum().clamp(min=1), loss.device)
        gaps = [
            _state_gap(own, teacher.states[layer], shares)
            for layer, own in student.states.items()
            if layer in teacher.states
        ]
        return loss + config.distill_hidden_weight * torch.stack(gaps).mean()

    def _output_gap(self, own: Tensor, taught: Tensor, used: Tensor | None) -> Tensor:
        own, taught = precise(own), precise(taught)
        count = len(own) if used is None else used.sum().clamp(min=1)
        if used is not None:
            own, taught = (x.where(used.view(-1, *[1] * (x.dim() - 1)), 0) for x in (own, taught))
        if own.dim() == 1:
            return F.mse_loss(own, taught, reduction="sum") / count
        temperature = self.config.distill_temperature
        own, taught = ((x / temperature).log_softmax(1) for x in (own, taught))
        total = F.kl_div(own, taught, reduction="sum", log_target=True)
        return temperature**2 * total / count


def _state_gap(own: HiddenState, taught: HiddenState, shares: Tensor) -> Tensor:
    """The mean square over the channels that both have, and over each sequence's rows."""
    x, offsets = own.x, own.offsets
    if (each := (len(offsets) - 1) // len(shares)) > 1:  # an embedder's pair is two sequences
        shares = shares[:, None].expand(-1, each).flatten() / each
    rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
    per_row = F.pad(shares / offsets.diff().clamp(min=1), (0, 1))  # spare rows get the 0
    weights = per_row.take(torch.searchsorted(offsets[1:], rows, right=True))
    most = min(x.size(1), taught.x.size(1))
    counts, width = weights[:, None] > 0, most
    if isinstance(own.width, Size) and isinstance(taught.width, Size):
        width = own.width.value.minimum(taught.width.value)  # type: ignore[assignment]
        counts = counts & (torch.arange(most, device=x.device) < width)
    gap = (precise(x[:, :most]) - taught.x[:, :most].detach()).where(counts, 0)
    return (gap.square().sum(1) * weights).sum() / width


def copy_captured(captured: CapturedOutputs, kept: CapturedOutputs) -> None:
    """Copies a teacher's trace out of a graph's pool. The first call, in the real run that precedes
    the capture, allocates."""
    if not kept.states:
        kept.outputs = [(torch.empty_like(values), None) for values, _ in captured.outputs]
        for layer, (x, offsets, width) in captured.states.items():
            kept.states[layer] = HiddenState(torch.empty_like(x), offsets, _lasting(width))
        if (words := captured.words) is not None:
            own = torch.empty_like(words.x)
            kept.words = words._replace(x=own, in_features=_lasting(words.in_features))
    if kept.words is not None and captured.words is not None:
        kept.words.x.copy_(captured.words.x)
    for (target, _), (values, _) in zip(kept.outputs, captured.outputs, strict=True):
        target.copy_(values.detach())
    for layer, state in captured.states.items():
        kept.states[layer].x.copy_(state.x.detach())


def _lasting(width: object) -> Size:
    """A student's would replace its value."""
    assert isinstance(width, Size)
    return Size(width.value.clone(), width.capacity, width.multiple)


def check_has_a_lesson(corpora: Iterable[Dataset], teacher: object) -> None:
    """For an embedder, whose batches mix the corpora."""
    kinds = {("pair_input_ids" in data[0], "labels" in data[0]) for data in corpora}
    if len(kinds) > 1:
        raise InputError("an embedder's corpora must all be texts, all pairs, or all scored pairs")
    if kinds == {(False, False)} and teacher is None:
        raise InputError("an embedder learns single texts only from a teacher")


def check_teacher(teacher: Supernet, student: Supernet, config: TrainingConfig) -> None:
    if type(teacher) is not type(student):
        raise InputError(
            f"the teacher is a {type(teacher).__name__}, not a {type(student).__name__}"
        )
    has_classes = hasattr(student, "class_layer")
    if (size := getattr(teacher, "embedding_size", 0)) != getattr(student, "embedding_size", 0):
        raise InputError(f"the teacher's vectors have {size} numbers, unlike the model's")
    for key in ["vocab_size"] + ["num_labels"] * has_classes:
        theirs, ours = getattr(teacher.config, key), getattr(student.config, key)
        if theirs != ours:
            raise InputError(f"the teacher's {key} is {theirs}, but the model's is {ours}")
    is_matched = isinstance(student, SingleStackSupernet) and bool(student.backbone.teacher_layers)
    if (
        config.distill_hidden_weight
        and teacher.full_subnet != student.full_subnet
        and not is_matched
    ):
        raise InputError(
            f"the teacher has {teacher.full_subnet}, but the model {student.full_subnet}; their "
            f"hidden states cannot be matched, so set distill_hidden_weight to 0"
        )
    rotations = {getattr(own.config, ROTATION_KEY, None) for own in (teacher, student)}
    if config.distill_hidden_weight and len(rotations) > 1:
        raise InputError(
            "the teacher's hidden channels are not rotated like the model's; teach with the sorted "
            "model, or set distill_hidden_weight to 0"
        )
