"""Training that ends on time, since its schedule follows the clock."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..data.sampling import Draw
from ..storage.files import read_own
from ..storage.model_files import SETTINGS_FILE, STATE_FILE
from ..storage.run_files import COMMITTED
from ..types import Record
from .checkpoints.progress import Progress
from .checkpoints.run_folder import RunFolder
from .config import LAST
from .reporting import Reporter
from .schedule import Schedule
from .steps.tiers import Tier
from .trainer import Trainer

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
    validates: bool = False  # at its start and along its way, and not only as the config says
    peak: float = 1.0  # of the learning rate, as a share of the config's


class Trained(NamedTuple):
    step: int
    seconds: float
    settings: Record
    best_step: int


def finish_saving(run: Path) -> None:
    """Where a kill has cut a save short."""
    if (run / COMMITTED).exists():
        (folder := RunFolder(run)).open()
        folder.close()


def progress_of(run: Path) -> Trained:
    finish_saving(run)
    stored, settings = (read_own(run / LAST / name) for name in (STATE_FILE, SETTINGS_FILE))
    best_step = stored.get("best", {}).get("loss", {}).get("step", 0)
    return Trained(stored.get("step", 0), stored.get("seconds", 0.0), settings, best_step)


class PacedTrainer(Trainer):
    """It trains to the end of the `phase`, or to the config's end if that comes first."""

    def __init__(self, *args: Any, phase: Phase, **options: Any) -> None:
        self._deadline, self._phase = time.perf_counter() + phase.seconds, phase
        super().__init__(*args, **options)

    def _make_plan(self) -> Schedule:
        self.paced_plan = schedule = _PacedPlan(self.config, self.space, self._corpora, 0, 1)
        schedule.deadline, schedule.phase = self._deadline, self._phase
        return schedule

    def _settle_tier(self, progress: Progress, reporter: Reporter) -> Tier:
        """A GPU's trial rehearses updates, which say nothing of the pace."""
        tier = super()._settle_tier(progress, reporter)
        self.paced_plan.start = None
        return tier


class _PacedPlan(Schedule):
    how_to_continue = "The same command continues."
    deadline: float
    phase: Phase
    start: tuple[int, float] | None = None  # this process's first step, and its time
    _passed = _done = 0.0  # of the phase: its share, and its seconds
    _pause_at = 0  # the step after which to validate or save
    _best, _best_seconds, _stale = math.inf, 0.0, 0

    def batches(self, step: int) -> list[list[Draw]]:
        """Each update begins here, so this is where the end is planned anew."""
        now, phase = time.perf_counter(), self.phase
        if self.start is None:
            self.start, self._paused = (step, now), now
            trained = progress_of(Path(self._config.output_dir)).seconds
            self._earlier = max(trained - phase.earlier_seconds, 0)
        first, start = self.start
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
        return [phase.draws(step)] if phase.draws else super().batches(step)

    def learning_rate(self, step: int) -> float:
        share = min(self._passed / _WARM_UP, (1 - self._passed) / (1 - _WARM_UP))
        return self._config.learning_rate * self.phase.peak * share

    def validates_after(self, steps: int) -> bool:
        return (self.phase.validates and steps == self._pause_at) or super().validates_after(steps)

    def saves_after(self, steps: int) -> bool:
        return 0 < steps == self._pause_at

    def noted(self, loss: float) -> float:
        """Takes in a validation's loss. The first updates may well harm a fit, so its own does not
        count as one to beat."""
        if self.start is None:
            return loss
        self._stale += 1
        if loss < (1 - _LEAST_GAIN) * self._best:
            self._best, self._best_seconds, self._stale = loss, self._done, 0
        if self._stale >= _PATIENCE and self._done >= 2 * self._best_seconds:
            self.deadline = min(self.deadline, time.perf_counter() + _COOL_DOWN * self._done)
        return loss
