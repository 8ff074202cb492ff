"""Training that ends on time, since its schedule follows the clock."""

import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..files import read_own
from ..models.model_files import STATE_FILE
from ..spaces import Architecture
from ..training.config import LAST
from ..training.order import Draw
from ..training.plan import Plan
from ..training.progress import Progress
from ..training.reporting import Reporter
from ..training.run_files import COMMITTED
from ..training.run_folder import RunFolder
from ..training.tiers import Tier
from ..training.trainer import Trainer


class Syllabus(NamedTuple):
    draws: Callable[[int], list[Draw]]  # an update's batch, from its step
    subnet: Callable[[float, random.Random], Architecture]  # from the share of the run that is over


_WARM_UP, _SECONDS_BETWEEN_SAVES = 0.06, 120


def finish_saving(run: Path) -> None:
    """Where a kill has cut a save short."""
    if (run / COMMITTED).exists():
        (folder := RunFolder(run)).open()
        folder.close()


def seconds_trained(run: Path) -> float:
    finish_saving(run)
    return read_own(run / LAST / STATE_FILE).get("seconds", 0.0)


class PacedTrainer(Trainer):
    """It trains for so many more `seconds`, or to the config's end if that comes first."""

    def __init__(
        self, seconds: float, syllabus: Syllabus | None, *args: Any, **options: Any
    ) -> None:
        self._deadline, self._syllabus = time.perf_counter() + seconds, syllabus
        super().__init__(*args, **options)

    def _make_plan(self) -> Plan:
        plan = _PacedPlan(self.config, self.space, self._corpora, 0, 1)
        plan.deadline, plan.syllabus = self._deadline, self._syllabus
        return plan

    def _settle_tier(self, progress: Progress, reporter: Reporter) -> Tier:
        """A GPU's trial rehearses updates, which say nothing of the pace."""
        tier = super()._settle_tier(progress, reporter)
        self._plan.start = None  # type: ignore[attr-defined]
        return tier


class _PacedPlan(Plan):
    how_to_continue = "The same command continues."
    deadline: float
    syllabus: Syllabus | None
    start: tuple[int, float] | None = None  # this process's first step, and its time
    _passed = 0.0

    def batches(self, step: int) -> list[list[Draw]]:
        """Each update begins here, so this is where the end is planned anew."""
        now = time.perf_counter()
        if self.start is None:
            self.start, self._saved = (step, now), now
            self._earlier = seconds_trained(Path(self._config.output_dir))
        first, start = self.start
        done, left = self._earlier + now - start, max(self.deadline - now, 1e-9)
        self._passed = max(done / (done + left), step / self._scheduled)
        if step > first:
            more = int(left * (step - first) / (now - start))
            self.steps = min(step + max(more, 1), self._scheduled)
        return [self.syllabus.draws(step)] if self.syllabus else super().batches(step)

    def subnets(self, step: int) -> list[Architecture]:
        rng = random.Random(f"subnet {self._config.seed} {step}")
        return [self.syllabus.subnet(self._passed, rng)] if self.syllabus else super().subnets(step)

    def learning_rate(self, step: int) -> float:
        share = min(self._passed / _WARM_UP, (1 - self._passed) / (1 - _WARM_UP))
        return self._config.learning_rate * share

    def saves_after(self, steps: int) -> bool:
        now = time.perf_counter()
        if is_due := self.start is not None and now - self._saved > _SECONDS_BETWEEN_SAVES:
            self._saved = now
        return is_due
