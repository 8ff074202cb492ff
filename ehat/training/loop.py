"""The one training loop: update, log, validate, save."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..evaluation.evaluator import describe
from ..ranks import Ranks
from ..spaces import Architecture
from ..types import Record
from .checkpoints.progress import Progress
from .config import TrainingConfig
from .reporting import Reporter
from .schedule import Schedule
from .updates import Updates


@dataclass(kw_only=True)
class Loop:
    """Runs a schedule from where its `progress` stands, until it ends or is asked to stop."""

    config: TrainingConfig
    schedule: Schedule
    progress: Progress
    updates: Updates
    evaluate: Callable[[Architecture], dict[str, float]]
    reporter: Reporter
    ranks: Ranks
    save: Callable[[Sequence[str]], None]  # as last/, and as these bests
    watched: dict[Architecture, int]  # the subnets to score at each validation, with their FLOPs
    stop_requested: threading.Event

    def run(self) -> None:
        progress = self.progress
        self._saved_step, self._clock = progress.step, time.perf_counter()
        while True:  # validation comes first, since a checkpoint may be older than its step's
            if self._validation_is_due():
                self._validate()
            elif self.schedule.saves_after(progress.step):
                self._save()
            if progress.step >= self.schedule.steps or self.has_stopped_early:
                return
            self._stop_if_asked()
            self._update()

    @property
    def has_stopped_early(self) -> bool:
        patience, progress = self.config.early_stopping_patience, self.progress
        is_out_of_patience = 0 < patience <= progress.validations_since_best
        return is_out_of_patience and progress.step < self.schedule.steps

    def _update(self) -> None:
        progress, config = self.progress, self.config
        if 0 < progress.step == config.full_size_steps:
            progress.forget_best()  # its subnets are untrained, however good its largest is
        self.schedule.before_update(progress.step, progress.seconds)
        for corpus, counts in self.updates.make(progress.step).items():
            progress.count(corpus, *counts)
        progress.step += 1
        self.reporter.advance(self.schedule.steps)
        if progress.step % config.logging_steps == 0 or self._validation_is_due():
            self._collect_loss()
            loss = progress.unlogged_loss / (progress.step - progress.logged_step)
            progress.unlogged_loss, progress.logged_step = 0.0, progress.step
            lr = self.schedule.learning_rate(progress.step - 1)
            figures = {"train_loss": loss, "learning_rate": lr, "seen": progress.seen}
            self.reporter.log(self._position() | figures)

    def _collect_loss(self) -> None:
        self.progress.unlogged_loss += self.updates.take_loss()
        self._check_finite(self.progress.unlogged_loss, "training")

    def _validation_is_due(self) -> bool:
        step = self.progress.step
        return self.schedule.validates_after(step) and step != self.progress.last.get("step")

    def _validate(self) -> None:
        config, progress, space = self.config, self.progress, self.schedule.space
        try:
            scores = self._scores(space.largest)
            self.schedule.after_validation(scores["loss"])
            main = first = next(iter(scores))
            if config.eval_smallest:
                smallest, main = self._scores(space.smallest), f"{first}_mean"
                means = {f"{key}_mean": (scores[key] + smallest[key]) / 2 for key in smallest}
                scores |= {f"{key}_smallest": value for key, value in smallest.items()} | means
            watched = [self._scores(subnet) for subnet in self.watched]
        except Diverged:
            raise
        except Exception:  # a faulty metric or dev set must not cost the updates so far
            if (
                self.ranks.world_size == 1
            ):  # others might not have met the fault, and would never join
                self._save()
            raise
        try:
            bests = progress.validated(self._position() | scores, config.best_metrics or [main])
        except InputError:
            self._save()
            raise
        if progress.step <= config.full_size_steps:
            progress.validations_since_best = 0
        self.reporter.log(progress.last | ({"subnets": watched} if watched else {}))
        epoch = progress.last["epoch"]
        self.reporter.say(f"step {progress.step}, epoch {epoch:.3g}: {describe(scores)}")
        self._save(bests, always=True)
        if watched:
            self.reporter.chart(first, list(self.watched.values()))

    def _scores(self, subnet: Architecture) -> dict[str, float]:
        self._stop_if_asked()
        scores = self.evaluate(subnet)
        self._check_finite(scores["loss"], "validation")
        return scores

    def _stop_if_asked(self) -> None:
        if self.ranks.sum([self.stop_requested.is_set()])[0]:
            self._save(always=self.progress.step == 0)
            self.reporter.say(f"Saved step {self.progress.step}. {self.schedule.how_to_continue}")
            raise KeyboardInterrupt

    def _save(self, bests: Sequence[str] = (), *, always: bool = False) -> None:
        if self._saved_step == self.progress.step and not always:
            return
        self._collect_loss()
        now = time.perf_counter()
        self.progress.seconds, self._clock = self.progress.seconds + now - self._clock, now
        self.save(bests)
        self._saved_step = self.progress.step

    def _position(self) -> Record:
        return {"step": self.progress.step, "epoch": self.schedule.epochs_after(self.progress.step)}

    def _check_finite(self, loss: float, kind: str) -> None:
        if not math.isfinite(loss):
            raise Diverged(f"the {kind} loss is {loss}", self.progress.step)


class Diverged(InputError):
    """The loss or the weights are no longer finite."""

    def __init__(self, symptom: str, step: int) -> None:
        remedy = "try a lower learning_rate"
        super().__init__(f"{symptom} at step {step}, which was not saved; {remedy}")
