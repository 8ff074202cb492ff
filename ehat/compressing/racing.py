"""Judges models by how far their outputs are from the source's, and races them."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean, stdev
from typing import TypeVar

import torch

from ..models.stack import StackSupernet
from ..models.trace import Trace
from ..spaces import Subnet
from ..training.config import TrainingConfig
from ..training.distillation import Lesson
from ..types import Batch

Runner = TypeVar("Runner", bound=Hashable)

_FIRST_ROUND = 4  # batches


def teaching(model: StackSupernet) -> dict[str, float]:
    """A fine-tuned classifier is so sure that only its softened outputs tell much."""
    return {"distill_weight": 1.0, "distill_temperature": 1.0 if model.predicts_words else 4.0}


class Judge:
    def __init__(self, source: StackSupernet, batches: Sequence[Batch]) -> None:
        self.batches, self._source, self._taught = batches, source, dict[int, Trace]()
        self._config = TrainingConfig.of(teaching(source) | {"distill_hidden_weight": 0})

    @torch.no_grad()
    def gap(self, model: StackSupernet, subnet: Subnet, number: int) -> float:
        """On one batch."""
        batch, source = self.batches[number], self._source
        options = model.scoring_options(batch)
        if number not in self._taught:
            self._taught[number] = taught = Trace(only_teaches=True)
            source(**batch, subnet=source.full_subnet, trace=taught, **options)
            taught.states.clear()
        lesson = Lesson(self._config, model.count_targets(batch), self._taught[number])
        out = model(**batch, subnet=subnet, trace=(trace := lesson.trace()), **options)
        return gap if math.isfinite(gap := float(lesson.loss(out.loss, trace))) else math.inf

    def mean_gap(self, model: StackSupernet, subnet: Subnet, count: int | None = None) -> float:
        return fmean(self.gap(model, subnet, n) for n in range(len(self.batches))[:count])


def race(runners: Iterable[Runner], gap: Callable[[Runner, int], float], batches: int) -> Runner:
    """The one with the least mean gap. Each round doubles the batches, and drops those that are
    two standard errors behind the leader, or in the worse half."""
    gaps, count = {runner: list[float]() for runner in runners}, 0
    while len(gaps) > 1 and count < batches:
        count = min(max(2 * count, _FIRST_ROUND), batches)
        for runner, own in gaps.items():
            own += [gap(runner, number) for number in range(len(own), count)]
        leader, *others = sorted(gaps, key=lambda runner: sum(gaps[runner]))
        close = [own for own in others[: len(gaps) // 2] if _is_close(gaps[own], gaps[leader])]
        gaps = {runner: gaps[runner] for runner in (leader, *close)}
    return next(iter(gaps))


def _is_close(own: Sequence[float], leading: Sequence[float]) -> bool:
    behind = [mine - theirs for mine, theirs in zip(own, leading, strict=True)]
    if len(behind) < 2 or not all(map(math.isfinite, behind)):
        return False
    return fmean(behind) < 2 * stdev(behind) / math.sqrt(len(behind))
