"""A subnet's loss when it also learns from a teacher's outputs and hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ehat_kernels import Size

from ..models.labels import at_least_fp32
from ..models.layers.captured import CapturedOutputs, HiddenState
from ..models.layers.packing import to_device
from ..spaces import Architecture


class DistillationSettings(NamedTuple):
    weight: float  # of the teacher's outputs, against the labels
    temperature: float
    hidden_weight: float = 0.0
    is_relative: bool = False  # whether a state's error counts against the teacher's size there


@dataclass
class DistillationLoss:
    """The loss of knowledge distillation (Hinton et al., 2015) for one batch and its `subnets`,
    with the hidden states matched too. If no `teacher` has run, the first subnet's pass is it."""

    settings: DistillationSettings
    targets: Tensor  # each sequence's number of terms in the labels' loss
    teacher: CapturedOutputs | None = None
    subnets: Sequence[Architecture] = ()

    def student_outputs(self) -> CapturedOutputs:
        """An empty record of outputs, which a student's pass fills."""
        if self.teacher is None or (lm_head := self.teacher.lm_head) is None:
            return CapturedOutputs()
        weight, temperature, *_ = self.settings
        return CapturedOutputs(lm_head._replace(share=weight, temperature=temperature))

    def __call__(self, label_loss: Tensor, student: CapturedOutputs) -> Tensor:
        (weight, _, hidden_weight, is_relative), teacher = self.settings, self.teacher
        if teacher is None:
            self.teacher = student
            return label_loss
        loss, pairs = label_loss, zip(student.outputs, teacher.outputs, strict=True)
        if student.teacher_lm_head is None:  # or else the head has mixed it into its loss
            outputs = sum(self._output_loss(x, y.detach(), used) for (x, used), (y, _) in pairs)
            loss = (1 - weight) * label_loss + weight * outputs
        if not hidden_weight:
            return loss
        # As in the labels' loss, so that it does not matter how an update is cut into batches.
        shares = to_device(self.targets / self.targets.sum().clamp(min=1), loss.device)
        hidden_losses = [
            _hidden_loss(state, teacher.states[layer], shares, is_relative)
            for layer, state in student.states.items()
            if layer in teacher.states
        ]
        return loss + hidden_weight * torch.stack(hidden_losses).mean()

    def _output_loss(self, student: Tensor, teacher: Tensor, used: Tensor | None) -> Tensor:
        student, teacher = at_least_fp32(student), at_least_fp32(teacher)
        count = len(student) if used is None else used.sum().clamp(min=1)
        if used is not None:
            used = used.view(-1, *[1] * (student.dim() - 1))
            student, teacher = student.where(used, 0), teacher.where(used, 0)
        if student.dim() == 1:
            return F.mse_loss(student, teacher, reduction="sum") / count
        temperature = self.settings.temperature
        student, teacher = ((x / temperature).log_softmax(1) for x in (student, teacher))
        total = F.kl_div(student, teacher, reduction="sum", log_target=True)
        return temperature**2 * total / count


def _hidden_loss(
    student: HiddenState, teacher: HiddenState, shares: Tensor, is_relative: bool
) -> Tensor:
    """The mean square over the channels that both have, and over each sequence's rows."""
    x, offsets = student.x, student.offsets
    if (each := (len(offsets) - 1) // len(shares)) > 1:  # an embedder's pair is two sequences
        shares = shares[:, None].expand(-1, each).flatten() / each
    rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
    per_row = F.pad(shares / offsets.diff().clamp(min=1), (0, 1))  # spare rows get the 0
    weights = per_row.take(torch.searchsorted(offsets[1:], rows, right=True))
    most = min(x.size(1), teacher.x.size(1))
    counts, width = weights[:, None] > 0, most
    if isinstance(student.width, Size) and isinstance(teacher.width, Size):
        width = student.width.value.minimum(teacher.width.value)  # type: ignore[assignment]
        counts = counts & (torch.arange(most, device=x.device) < width)
    wanted = at_least_fp32(teacher.x[:, :most].detach())
    squares = (at_least_fp32(x[:, :most]) - wanted).where(counts, 0).square().sum(1)
    size = wanted.where(counts, 0).square().sum(1).clamp(min=1e-12) if is_relative else width
    return (squares * weights / size).sum()


def copy_captured(captured: CapturedOutputs, kept: CapturedOutputs) -> None:
    """Copies a teacher's outputs out of a graph's pool. The first call, in the real run that
    precedes the capture, allocates."""
    if not kept.states:
        kept.outputs = [(torch.empty_like(values), None) for values, _ in captured.outputs]
        for layer, (x, offsets, width) in captured.states.items():
            kept.states[layer] = HiddenState(torch.empty_like(x), offsets, _lasting(width))
        if (lm_head := captured.lm_head) is not None:
            x, width = torch.empty_like(lm_head.x), _lasting(lm_head.in_features)
            kept.lm_head = lm_head._replace(x=x, in_features=width)
    if kept.lm_head is not None and captured.lm_head is not None:
        kept.lm_head.x.copy_(captured.lm_head.x)
    for (target, _), (values, _) in zip(kept.outputs, captured.outputs, strict=True):
        target.copy_(values.detach())
    for layer, state in captured.states.items():
        kept.states[layer].x.copy_(state.x.detach())


def _lasting(width: object) -> Size:
    """A copy of the teacher's width, whose value a student's pass would replace."""
    assert isinstance(width, Size)
    return Size(width.value.clone(), width.capacity, width.multiple)
