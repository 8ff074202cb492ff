"""How far a model's outputs are from the source's."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from ..models.layers.captured import Trace
from ..models.single_stack import StackSupernet
from ..spaces import Subnet
from ..training.config import TrainingConfig
from ..types import Batch
from .loss import Lesson


def distillation_settings(model: StackSupernet) -> dict[str, float]:
    """A fine-tuned classifier is so sure that only its softened outputs tell much."""
    return {"distill_weight": 1.0, "distill_temperature": 1.0 if model.predicts_words else 4.0}


class TeacherDivergence:
    """The distillation loss on some batches, without its hidden states."""

    def __init__(self, teacher: StackSupernet, batches: Sequence[Batch]) -> None:
        self._batches, self._teacher, self._traces = batches, teacher, dict[int, Trace]()
        settings = distillation_settings(teacher) | {"distill_hidden_weight": 0}
        self._config = TrainingConfig.of(settings)

    @torch.no_grad()
    def __call__(
        self, model: StackSupernet, subnet: Subnet | None = None, batches: int | None = None
    ) -> float:
        numbers = range(len(self._batches))[:batches]
        mean = fmean(self._on_batch(model, subnet or model.full_subnet, n) for n in numbers)
        return mean if math.isfinite(mean) else math.inf

    def _on_batch(self, model: StackSupernet, subnet: Subnet, number: int) -> float:
        batch, teacher = self._batches[number], self._teacher
        options = model.scoring_options(batch)
        if number not in self._traces:
            self._traces[number] = taught = Trace(only_teaches=True)
            teacher(**batch, subnet=teacher.full_subnet, trace=taught, **options)
            taught.states.clear()
        lesson = Lesson(self._config, model.count_targets(batch), self._traces[number])
        out = model(**batch, subnet=subnet, trace=(trace := lesson.trace()), **options)
        return float(lesson.loss(out.loss, trace))
