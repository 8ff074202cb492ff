"""How far a model's outputs are from the source's."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from ..models.layers.captured import CapturedOutputs
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..types import Batch
from .loss import DistillationLoss, DistillationSettings


def temperature_for(model: Supernet) -> float:
    """The distillation's temperature. A classifier is so sure that only soft outputs tell much."""
    return 1.0 if model.is_language_model else 4.0


class TeacherDivergence:
    """The distillation loss on some batches, without its hidden states."""

    def __init__(self, teacher: Supernet, batches: Sequence[Batch], in_bf16: bool = False) -> None:
        self._batches, self._teacher, self._in_bf16 = batches, teacher, in_bf16
        self._captured: dict[int, CapturedOutputs] = {}
        self._settings = DistillationSettings(weight=1.0, temperature=temperature_for(teacher))

    @torch.no_grad()
    def __call__(
        self, model: Supernet, subnet: Architecture | None = None, batches: int | None = None
    ) -> float:
        """The mean over the first `batches`."""
        numbers = range(len(self._batches))[:batches]
        with torch.autocast(model.device.type, torch.bfloat16, self._in_bf16):
            mean = fmean(self._on_batch(model, subnet or model.full_subnet, n) for n in numbers)
        return mean if math.isfinite(mean) else math.inf

    def _on_batch(self, model: Supernet, subnet: Architecture, number: int) -> float:
        batch, teacher = self._batches[number], self._teacher
        options = model.scoring_options(batch)
        if number not in self._captured:
            self._captured[number] = outputs = CapturedOutputs(is_teacher=True)
            teacher(**batch, subnet=teacher.full_subnet, captured=outputs, **options)
            outputs.states.clear()
        loss = DistillationLoss(self._settings, model.count_targets(batch), self._captured[number])
        captured = loss.student_outputs()
        out = model(**batch, subnet=subnet, captured=captured, **options)
        return float(loss(out.loss, captured))
