"""How far a model's outputs are from the source's."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from ..models.layers.captured import CapturedOutputs
from ..models.single_stack import SingleStackSupernet
from ..spaces import Subnet
from ..training.config import TrainingConfig
from ..types import Batch
from .loss import DistillationLoss


def distillation_settings(model: SingleStackSupernet) -> dict[str, float]:
    """A fine-tuned classifier is so sure that only its softened outputs tell much."""
    return {"distill_weight": 1.0, "distill_temperature": 1.0 if model.is_language_model else 4.0}


class TeacherDivergence:
    """The distillation loss on some batches, without its hidden states."""

    def __init__(self, teacher: SingleStackSupernet, batches: Sequence[Batch]) -> None:
        self._batches, self._teacher, self._traces = batches, teacher, dict[int, CapturedOutputs]()
        settings = distillation_settings(teacher) | {"distill_hidden_weight": 0}
        self._config = TrainingConfig.of(settings)

    @torch.no_grad()
    def __call__(
        self, model: SingleStackSupernet, subnet: Subnet | None = None, batches: int | None = None
    ) -> float:
        numbers = range(len(self._batches))[:batches]
        mean = fmean(self._on_batch(model, subnet or model.full_subnet, n) for n in numbers)
        return mean if math.isfinite(mean) else math.inf

    def _on_batch(self, model: SingleStackSupernet, subnet: Subnet, number: int) -> float:
        batch, teacher = self._batches[number], self._teacher
        options = model.scoring_options(batch)
        if number not in self._traces:
            self._traces[number] = taught = CapturedOutputs(is_teacher=True)
            teacher(**batch, subnet=teacher.full_subnet, captured=taught, **options)
            taught.states.clear()
        distillation = DistillationLoss(
            self._config, model.count_targets(batch), self._traces[number]
        )
        out = model(
            **batch, subnet=subnet, captured=(captured := distillation.captured()), **options
        )
        return float(distillation.loss(out.loss, captured))
