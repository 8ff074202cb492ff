"""A subnet's loss when it also learns from a teacher's outputs and hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..models.labels import precise
from ..models.supernet import Supernet
from ..models.trace import Trace
from .config import TrainingConfig


class Lesson:
    """Serves one batch. Unless it has been given a teacher's trace, the first pass teaches."""

    def __init__(self, config: TrainingConfig, targets: Tensor, teacher: Trace | None) -> None:
        self._config, self._teacher = config, teacher
        # As in the labels' loss, so that it does not matter how an update is cut into batches.
        self._shares = targets / targets.sum().clamp(min=1)

    def loss(self, label_loss: Tensor, student: Trace) -> Tensor:
        config, teacher = self._config, self._teacher
        if teacher is None:
            self._teacher = student
            return label_loss
        pairs = zip(student.outputs, teacher.outputs, strict=True)
        outputs = sum(
            self._output_gap(own, taught.detach(), used) for (own, used), (taught, _) in pairs
        )
        loss = (1 - config.distill_weight) * label_loss + config.distill_weight * outputs
        if not config.distill_hidden_weight:
            return loss
        gaps = [
            self._state_gap(own, teacher.states[layer][0].detach(), offsets)
            for layer, (own, offsets) in student.states.items()
            if layer in teacher.states
        ]
        return loss + config.distill_hidden_weight * torch.stack(gaps).mean()

    def _output_gap(self, own: Tensor, taught: Tensor, used: Tensor | None) -> Tensor:
        own, taught = precise(own), precise(taught)
        if own.dim() == 1:
            return F.mse_loss(own, taught)
        if used is not None:
            own, taught = (x.where(used[:, None], 0) for x in (own, taught))
        heat = self._config.distill_temperature
        own, taught = ((x / heat).log_softmax(1) for x in (own, taught))
        total = F.kl_div(own, taught, reduction="sum", log_target=True)
        return heat**2 * total / (len(own) if used is None else used.sum().clamp(min=1))

    def _state_gap(self, own: Tensor, taught: Tensor, offsets: Tensor) -> Tensor:
        """The mean square over the channels that both have, and over each sequence's rows."""
        rows = torch.arange(len(own), dtype=offsets.dtype, device=own.device)
        per_row = F.pad(self._shares / offsets.diff().clamp(min=1), (0, 1))  # spare rows get the 0
        weights = per_row[torch.searchsorted(offsets[1:], rows, right=True)]
        width = min(own.size(1), taught.size(1))
        gap = (precise(own[:, :width]) - taught[:, :width]).where(weights[:, None] > 0, 0)
        return gap.square().mean(1) @ weights


def check_teacher(teacher: Supernet, student: Supernet, config: TrainingConfig) -> None:
    if type(teacher) is not type(student):
        raise InputError(
            f"the teacher is a {type(teacher).__name__}, not a {type(student).__name__}"
        )
    has_classes = student.label_names == ("labels",) and not student.token_labels
    for key in ["vocab_size"] + ["num_labels"] * has_classes:
        theirs, ours = getattr(teacher.config, key), getattr(student.config, key)
        if theirs != ours:
            raise InputError(f"the teacher's {key} is {theirs}, but the model's is {ours}")
    if config.distill_hidden_weight and teacher.full_subnet != student.full_subnet:
        raise InputError(
            f"the teacher has {teacher.full_subnet}, but the model {student.full_subnet}; their "
            f"hidden states cannot be matched, so set distill_hidden_weight to 0"
        )
