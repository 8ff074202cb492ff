"""Takes an opened model through the recipe to one target, and writes what came of it."""

import math
from bisect import bisect_left
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, cast

from ..compressing.clock import Clock
from ..compressing.curve import write_search
from ..compressing.distilling import distil
from ..compressing.findings import Findings, Row
from ..compressing.quality import Quality
from ..compressing.recipe import Choice, Recipe
from ..compressing.settings import Target
from ..compressing.shapes import Shapes, spread
from ..compressing.state import RUN, State
from ..errors import InputError, say
from ..exporting.writer import export_subnet
from ..models.model_files import replaceable_model
from ..searching import journal
from ..searching.latency.timing import noise_doubts, rounded
from ..spaces import Space, Subnet
from ..spaces.catalogue import parse_space
from ..training.resuming import weights_fingerprint
from ..types import Record
from .exporting import task_settings
from .material import Material

_LATER_EFFORT = 0.4  # of the first target's, in the stages that another one repeats
_TOLERANCE = 0.05  # of a measured speed-up
_TRIED_SPEEDS, _GENTLE_SPEEDUPS = 12, (1.5, 1.25, 1.1)  # for a limit on the drop


class CompressResult(NamedTuple):
    path: Path  # of the export
    subnet: Subnet
    speedup: float  # as measured
    latency_ms: float
    metric: str
    source_score: float
    score: float
    error: float  # the standard error of their difference
    report: Path
    loader: str
    needs_remote_code: bool
    summary: str
    warnings: list[str]


class Compression:
    def __init__(
        self, material: Material, name: str, state: State, target: Target, config: Record
    ) -> None:
        self._material, self._name, self._config = material, name, config
        self._state, self._target, self._source = state, target, material.source
        self._export = state.folder / target.name
        self._search = state.folder / f"search-{target.name}"
        replaceable_model(self._export, overwrite=True)
        journal.check_is_free(self._search, may_have_search=True)
        state.check_same(weights=weights_fingerprint(self._source))

        shapes, length = (
            Shapes(self._source, target.any_shape),
            target.length or material.usual_length,
        )
        profile = state.profile(f"{'-'.join(['profile', *target.serving])}.csv")
        self._clock = Clock(self._source, shapes, target, length, profile)
        is_later = state.get("is_trained") and state.get("target") != target.name
        effort = state.budget * (_LATER_EFFORT if is_later else 1)
        training, validation, _ = material.lessons.values()
        self._recipe = Recipe(
            self._source, training, validation, shapes, self._clock, state, effort
        )

    def result(self) -> CompressResult:
        state, recipe, clock, target = self._state, self._recipe, self._clock, self._target
        size, length = target.batch_size, clock.stopwatch.length
        state.announce(f"Timing in {target.runtime}, for a batch of {size} with {length} tokens")
        clock.start(recipe.seconds("timing"))
        limit = clock.limit(target)
        say(f"The source takes {rounded(clock.source_ms)} ms.")
        recipe.sort()
        if not state.get("space"):
            recipe.plan(limit)
            state.keep(target=target.name)
        clock.save_for(self._space)
        least = min(clock.share(cast(Subnet, own)) for own in self._space)
        if state.get("target") != target.name and target.max_drop is None and limit < least:
            raise clock.unreachable(least, f"of the run in {state.folder}")
        if not state.get("is_trained"):
            run, notes = self._material.run, self._material.notes(self._name)
            config = self._config | {"max_seq_length": run.task.max_length}
            distil(recipe, self._space, self._reserve(), config, run.tokenizer, notes)
        if state.get("target") == target.name and target.max_drop is None:
            return self._deliver(Choice(Subnet(**state.get("subnet")), recipe.supernet))
        state.announce("Searching")
        return self._deliver(self._within(limit) if target.max_drop is None else self._fastest())

    @cached_property
    def _space(self) -> Space:
        return parse_space(self._state.get("space"), str(self._state.folder))

    def _within(self, limit: float) -> Choice:
        """Far from what the run was aimed at, a fit may beat its subnets."""
        state, recipe = self._state, self._recipe
        trained = recipe.search(self._space, limit)
        trained = trained._replace(
            subnet=recipe.settled(trained.subnet, state.get("layers"), limit)
        )
        subnet, order, gap = recipe.best_shape(limit)
        if (to_beat := recipe.gap(trained)) <= gap:
            return trained
        fit = recipe.fit(recipe.settled(subnet, order, limit))
        return fit if recipe.gap(fit) < to_beat else trained

    def _fastest(self) -> Choice:
        """The fastest whose drop on the validation rows is within the limit."""
        recipe, most = self._recipe, self._target.max_drop or 0
        limits = spread(
            sorted(self._clock.share(cast(Subnet, own)) for own in self._space), _TRIED_SPEEDS
        )
        search, drops = cache(lambda limit: recipe.search(self._space, limit)), []

        def is_good(choice: Choice) -> bool:
            drops.append(self._quality(choice, "validation").drop)
            return drops[-1] <= most

        if (place := bisect_left(limits, True, key=lambda own: is_good(search(own)))) < len(limits):
            return search(limits[place])
        recipe.effort = _LATER_EFFORT * self._state.budget
        for speedup in _GENTLE_SPEEDUPS:
            if is_good(choice := recipe.fit(recipe.best_shape(1 / speedup)[0])):
                return choice
        raise InputError(
            f"no subnet loses as little as {most:g}; the least is {min(drops):.3g}. The run is "
            f"kept, so another --max_drop or a --speedup needs no training"
        )

    def _deliver(self, choice: Choice) -> CompressResult:
        run, state, target, clock = self._material.run, self._state, self._target, self._clock
        state.announce("Measuring and exporting")
        quality = self._quality(choice, "testing")
        timings = clock.compared(choice.subnet, self._recipe.seconds("settling"))
        whole, size = map(self._source.count_parameters, (self._source.full_subnet, choice.subnet))
        rows = [Row("source", timings[0], whole, quality.source)]
        if target.quantize:
            score = self._quality(Choice(self._source.full_subnet, self._source), "testing").result
            rows.append(Row(f"source in {target.quantize}", timings[1], whole, score))
        rows.append(Row("result", timings[-1], size, quality.result))
        findings = Findings(rows, quality, choice.subnet, choice.is_fit, clock.profile.conditions)

        library = "sentence-transformers" if self._source.has_modules else "transformers"
        card = findings.card(self._name, self._material.split.source.name, library)
        parts = (
            run.task,
            run.tokenizer,
            task_settings(run),
            self._export,
            target.runtime == "onnx",
            True,
        )
        done = export_subnet(
            choice.model.cpu(), choice.parts[1], *parts, quantize=target.quantize, card=card
        )
        choice.model.to(self._source.device)
        write_search(
            self._search, state.folder / RUN, self._recipe, self._space, choice, findings, target
        )
        state.keep(seconds=0)  # the next target has a clock of its own
        scores = quality.metric, quality.source, quality.result, quality.error
        return CompressResult(
            *(done.path, choice.subnet, findings.speedup, timings[-1].latency_ms, *scores),
            *(self._search / "report.html", done.loader, done.needs_remote_code),
            *(findings.summary(), self._doubts(findings)),
        )

    def _doubts(self, findings: Findings) -> list[str]:
        target, timing, drop = self._target, findings.rows[-1].timing, findings.quality.drop
        doubts = noise_doubts("the result's", timing.spread_ms / timing.latency_ms)
        is_slow = findings.speedup < (1 - _TOLERANCE) * (target.speedup or 0)
        if is_slow or timing.latency_ms > (1 + _TOLERANCE) * (target.latency_ms or math.inf):
            doubts.append("in the last timing the result missed its target; try a quiet machine")
        if self._state.spent > (1 + 2 * _TOLERANCE) * self._state.budget:
            doubts.append(
                "the budget was too short for this model; more --minutes give a better one"
            )
        if target.max_drop is not None and drop > target.max_drop:
            doubts.append(
                f"the drop was within its limit in validation, but is {drop:.3g} in the test"
            )
        return doubts

    def _quality(self, choice: Choice, part: str) -> Quality:
        return self._material.quality(choice, part, self._target, self._recipe.tokens("testing"))

    def _reserve(self) -> float:
        """The seconds that all after the training will take, up to half of those that are left."""
        recipe, target = self._recipe, self._target
        tokens = self._material.test_tokens(recipe.tokens("testing"))
        scorings = 1 + bool(target.quantize) + 4 * (target.max_drop is not None)
        passes = 1.7 * scorings * tokens + 6 * recipe.tokens("judging") + 3000
        builds = (2 + 2 * scorings * bool(target.quantize)) * self._clock.build_seconds
        return min(passes * recipe.pace + recipe.seconds("settling") + builds, self._state.left / 2)
