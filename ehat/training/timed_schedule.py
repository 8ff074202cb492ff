"""A schedule that follows the clock, so that training ends on time."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..data.examples import Dataset
from ..data.sampling import Draw
from ..spaces import Space
from ..types import Batch
from .config import TrainingConfig
from .schedule import Schedule

_WARM_UP, _SECONDS_BETWEEN_SAVES = 0.06, 120
_VALIDATIONS, _LEAST_SECONDS_BETWEEN = 8, 15
# Training ends early once so many validations, and the later half of its time, have gained less
# than this share. The learning rate then falls to 0 within the last share of the time so far.
_PATIENCE, _LEAST_GAIN, _COOL_DOWN = 4, 0.01, 0.15


class Phase(NamedTuple):
    """One warm-up and decay of the learning rate, which a run may have several of."""

    seconds: float  # that are left of it
    first_step: int = 0
    earlier_seconds: float = 0.0  # of the run, before that step
    draws: Callable[[int], list[Draw]] | None = None  # an update's batch, from its step
    view: Callable[[int, Batch], Batch] | None = None
    validates: bool = False  # at its start and along its way, and not only as the config says
    peak: float = 1.0  # of the learning rate, as a share of the config's


class TimedSchedule(Schedule):
    """A schedule that ends with its `phase`, or where the config does if that comes first."""

    how_to_continue = "The same command continues."
    _start: tuple[int, float] | None = None  # this process's first step, and its time
    _passed = _done = 0.0  # of the phase: its share, and its seconds
    _pause_at = 0  # the step after which to validate or save
    _best, _best_seconds, _stale = math.inf, 0.0, 0

    def __init__(
        self,
        config: TrainingConfig,
        space: Space,
        corpora: Mapping[str, Dataset],
        rank: int,
        ranks: int,
        *,
        phase: Phase,
    ) -> None:
        self.phase, self.deadline = phase, time.perf_counter() + phase.seconds
        super().__init__(config, space, corpora, rank, ranks)

    def before_update(self, step: int, seconds: float) -> None:
        """Plans the end anew, from the pace so far."""
        now, phase = time.perf_counter(), self.phase
        if self._start is None:
            self._start, self._paused = (step, now), now
            self._earlier = max(seconds - phase.earlier_seconds, 0)
        first, start = self._start
        self._done, left = self._earlier + now - start, max(self.deadline - now, 1e-9)
        by_steps = (step - phase.first_step) / (self._scheduled - phase.first_step)
        self._passed = max(self._done / (self._done + left), by_steps)
        if step > first:
            more = int(left * (step - first) / (now - start))
            self.steps = min(step + max(more, 1), self._scheduled)
        between = max((self._done + left) / _VALIDATIONS, _LEAST_SECONDS_BETWEEN)
        between = min(between, _SECONDS_BETWEEN_SAVES)
        if now - self._paused >= between and left > between / 2:
            self._paused, self._pause_at = now, step + 1

    def batches(self, step: int) -> list[list[Draw]]:
        return [self.phase.draws(step)] if self.phase.draws else super().batches(step)

    def view(self, step: int, batch: Batch) -> Batch:
        return self.phase.view(step, batch) if self.phase.view else batch

    def learning_rate(self, step: int) -> float:
        share = min(self._passed / _WARM_UP, (1 - self._passed) / (1 - _WARM_UP))
        return self._config.learning_rate * self.phase.peak * share

    def validates_after(self, steps: int) -> bool:
        return (self.phase.validates and steps == self._pause_at) or super().validates_after(steps)

    def saves_after(self, steps: int) -> bool:
        return 0 < steps == self._pause_at

    def after_validation(self, loss: float) -> None:
        """Brings the deadline forward once the loss has stopped falling."""
        # The first updates may well harm a fit, so the loss before them is not one to beat.
        if self._start is None or not self.phase.validates:
            return
        self._stale += 1
        if loss < (1 - _LEAST_GAIN) * self._best:
            self._best, self._best_seconds, self._stale = loss, self._done, 0
        if self._stale >= _PATIENCE and self._done >= 2 * self._best_seconds:
            self.deadline = min(self.deadline, time.perf_counter() + _COOL_DOWN * self._done)
