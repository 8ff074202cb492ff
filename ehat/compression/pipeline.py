"""From a source and a limit to a student: choose a shape, fit it, and train it if there is time."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
from safetensors.torch import load_file

from ..errors import InputError
from ..spaces import Architecture
from ..storage.model_files import WEIGHTS_FILE
from ..training.checkpoints.resuming import finish_saving
from ..training.config import LAST
from .distilling import Distillation
from .latency import LatencyModel, Measurement
from .settings import Target
from .shaping.costs import SublayerCosts
from .shaping.shapes import Ladder
from .shaping.stages import Stages, Student
from .state import TargetRun

_FINALISTS, _FAR_BEHIND = 3, 1.5
_TOLERANCE, _NARROWINGS = 0.02, 3  # of the last timing, and the tries to come within it
_TRIED_SPEEDS, _GAIN_OF_TRAINING = 15, 1.4  # for a limit on the drop


@dataclass(kw_only=True)
class Pipeline:
    """Chains the stages for one target. A `limit` is a share of the source's latency, or None if
    speed is not the target."""

    target: Target
    stages: Stages
    latency: LatencyModel
    costs: SublayerCosts  # of what is to be saved: time, or else bytes
    distillation: Distillation
    reserve: Callable[[], float]  # the seconds that all after the training will take

    @property
    def uncut(self) -> Student:
        full = self.stages.shapes.full
        return Student(full, self.stages.source.extract(full, shares_embedding=True))

    def best_within(self, limit: float | None) -> Student:
        if (run := self._target_run()) and (student := self._stored(run)):
            return self._trained(student)
        if run is not None:
            return self._trained(self.stages.fits([run.subnet])[0])
        self.stages.state.announce("Choosing a shape")
        ladder, _ = self._best_ladder(limit or math.inf, races=self._may_train)
        subnet = self._settled(ladder, limit)
        subnets = [subnet]
        for fallback in self.stages.fallbacks(self.costs, subnet):
            with suppress(InputError):  # it is too slow
                subnets.append(self._settled(fallback, limit))
        self.stages.state.announce(f"Fitting {'; or '.join(map(str, subnets))}")
        students = [*self.stages.fits(subnets), *self._from_other_runs(limit, subnet)]
        return self._trained(min(students, key=lambda fit: self.stages.divergence(fit.model)))

    def fastest(self, drop_of: Callable[[Student], float], most: float) -> Iterator[Student]:
        """Students whose drop on the validation rows is within the `most`, the fastest first.
        Training aims somewhat beyond the fastest quick fit that is."""
        stages, costs = self.stages, self.costs
        least, full = map(costs.of, (stages.shapes.smallest(self._any_shape), stages.shapes.full))
        budgets = np.geomspace(least, 0.95 * full, _TRIED_SPEEDS).tolist()
        stages.state.announce("Looking for the fastest shape")
        quick = cache(lambda budget: self._best_ladder(budget, races=False))

        def fit_at(budget: float) -> Student:
            return stages.fits([quick(budget)[0](budget)])[0]

        first = bisect_left(budgets, True, key=lambda budget: drop_of(quick(budget)[1]) <= most)
        first = min(first, len(budgets) - 1)
        if self._may_train:
            run = self._target_run()
            aim = max(budgets[first] / _GAIN_OF_TRAINING, budgets[0])
            self._trained((run and self._stored(run)) or fit_at(aim))
        runs = {costs.of(run.subnet): run for run in self._usable_runs()}
        for budget in sorted({*runs, *budgets[max(first - 1, 0) :]}):
            student = self._stored(runs[budget]) if budget in runs else fit_at(budget)
            if student and drop_of(student) <= most:
                yield student

    def confirmed(self, student: Student, limit: float | None) -> tuple[Student, Measurement]:
        """Times the student anew, and cuts it further if it now misses the limit."""
        seconds = 2 * self.stages.seconds("settling")
        allowed, before = (1 + _TOLERANCE) * (limit or math.inf), student.subnet
        for _ in range(_NARROWINGS):
            measured = self.latency.measure_anew(student.subnet, seconds, allowed)
            if measured.share <= allowed:
                return student if student.subnet == before else self._mended(student), measured
            student = self._narrowed(student, limit)
        raise InputError(
            f"the result is only {1 / measured.share:.2f} times as fast as the source, and its "
            f"timings vary; its run is kept, so try the same command on a quiet machine"
        )

    @property
    def _any_shape(self) -> bool:
        return bool(self.target.any_shape)

    @property
    def _may_train(self) -> bool:
        run = self._target_run()
        return self.stages.state.budget > 0 or bool(run and (run.phase or not run.is_trained))

    def _target_run(self) -> TargetRun | None:
        return self.stages.state.runs.get(self.target.name)

    def _usable_runs(self) -> list[TargetRun]:
        return [
            run
            for run in self.stages.state.runs.values()
            if run.is_trained
            and (self._any_shape or not run.any_shape)
            and self.stages.shapes.is_small_enough(run.subnet)
        ]

    def _best_ladder(self, budget: float, races: bool) -> tuple[Ladder, Student]:
        """The best kind of shape for a budget, with its quick fit. Training may change the ranking
        of the fits, so if it `races`, the finalists are trained briefly."""
        stages, state, costs = self.stages, self.stages.state, self.costs
        budget = min(budget, costs.of(stages.shapes.full))
        ladders = stages.ladders(costs, budget, self._any_shape)
        rivals = [] if self._any_shape else stages.rivals(costs)
        fits = stages.fits([ladder(budget) for ladder in (*ladders, *rivals)], "finalists")
        divergences = [max(stages.divergence(fit.model), 1e-12) for fit in fits]
        least = min(divergences[: len(ladders)])
        if rivals:
            ratio = {self.target.name: divergences.pop() / least}
            state.keep(any_shape_ratios=(state.get("any_shape_ratios") or {}) | ratio)
        ranked = sorted(range(len(divergences)), key=divergences.__getitem__)[:_FINALISTS]
        finalists = ranked[:1] + [n for n in ranked[1:] if divergences[n] < _FAR_BEHIND * least]
        seconds, best = stages.seconds("racing") / len(finalists), finalists[0]
        if races and len(finalists) > 1 and self.distillation.is_worth_a_trial(fits[best], seconds):
            state.announce(f"Racing {len(finalists)} shapes")
            best = min(finalists, key=lambda n: self.distillation.trial(fits[n], seconds)[0])
        return ladders[best], fits[best]

    def _settled(self, ladder: Ladder, limit: float | None) -> Architecture:
        if limit is None:
            return ladder(self.costs.of(self.stages.shapes.full))
        return self.latency.settled(ladder, limit, self.stages.seconds("settling"))

    def _narrowed(self, student: Student, limit: float | None) -> Student:
        ladder = self.stages.ladder_below(self.costs, student.subnet, self._any_shape)
        subnet = self._settled(ladder, limit)
        return student if subnet == student.subnet else self.stages.narrowed(student, subnet)

    def _mended(self, student: Student) -> Student:
        """Trains briefly, since even a slight cut undoes much of a long training."""
        stages, seconds = self.stages, self.stages.seconds("mending")
        if not (student.is_trained and self.distillation.is_worth_a_trial(student, seconds)):
            return student
        stages.state.announce("Distilling again, after a further cut")
        divergence, trained = self.distillation.trial(student, seconds)
        return trained if divergence < stages.divergence(student.model) else student

    def _from_other_runs(self, limit: float | None, settled: Architecture) -> list[Student]:
        """What has been trained for another target may beat a fit: as it is, or cut further."""
        runs, bound = self._usable_runs(), limit or math.inf
        faster = [run for run in runs if self.costs.of(run.subnet) <= bound]
        slower = [run for run in runs if run not in faster]
        chosen = [
            pick(group, key=lambda run: self.costs.of(run.subnet))
            for pick, group in ((max, faster), (min, slower))
            if group
        ]
        found = []
        for student in filter(None, map(self._stored, chosen)):
            with suppress(InputError):  # none of its parts is within the limit
                if self.costs.of(student.subnet) > bound:
                    is_sharper = (student.subnet.resolution or 0) > (settled.resolution or 0)
                    rescaled = self.stages.rescaled(student, settled) if is_sharper else None
                    student = rescaled or self._narrowed(student, limit)
                found.append(student)
        return found

    def _stored(self, run: TargetRun) -> Student | None:
        """A run's best student, or None before its first save."""
        source, folder = self.stages.source, self.stages.state.folder / run.folder
        finish_saving(folder)
        file = folder / (LAST if run.is_supernet else "best") / WEIGHTS_FILE
        if not file.exists():
            return None
        shape = source.full_subnet if run.is_supernet else run.subnet
        model = source.extract(shape, shares_embedding=True)
        model.load_state_dict(load_file(file))
        if run.is_supernet:
            model = model.extract(run.subnet, shares_embedding=True)
            return Student(run.subnet, model, is_trained=True)
        return Student(run.subnet, model, is_trained=run.is_trained, run=run.folder)

    def _trained(self, student: Student) -> Student:
        state, run = self.stages.state, self._target_run()
        if not self._may_train:
            return student
        if run is None or run.is_supernet or run.subnet != student.subnet:
            run = state.new_run(self.target.name, student.subnet, self._any_shape)
        state.announce("Distilling")
        student = self.distillation.train(student, run, state.left - self.reserve())
        run.is_trained, run.phase = True, {}
        state.keep(minutes=max(state.minutes, state.get("minutes") or 0))
        return student
