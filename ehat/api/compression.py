"""Takes an opened model through the recipe to one target, and writes what came of it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, cast

from torch import Tensor

from ..compressing.clock import Clock
from ..compressing.curve import write_search
from ..compressing.findings import Findings, Row
from ..compressing.lessons import Lessons
from ..compressing.quality import Answer, Quality, labelled_quality, unlabelled_quality
from ..compressing.recipe import Choice, Recipe
from ..compressing.settings import Target
from ..compressing.shapes import Shapes, spread
from ..compressing.state import RUN, State
from ..errors import InputError, notify, say
from ..exporting.entry_points import entry_points
from ..exporting.onnx_files import in_onnx
from ..exporting.writer import export_subnet
from ..files import write_records
from ..models.model_files import replaceable_model
from ..models.stack import StackSupernet
from ..searching import journal
from ..searching.latency.timing import noise_doubts
from ..spaces import Space, Subnet
from ..spaces.catalogue import parse_space
from ..tasks.evaluation import joined, plain_forward
from ..tasks.splitting import Split
from ..tasks.task import DevSet
from ..training.locations import anchored
from ..training.resuming import weights_fingerprint
from ..types import Batch, Record
from .exporting import task_settings
from .run import Run
from .scoring import predict
from .sources import IN_MEMORY

TRAINING: Record = {"early_stopping_patience": 0, "max_grad_norm": 1.0}
TRAINING |= {"adam_beta2": 0.99, "adam_epsilon": 1e-8}
_BLOCK_TOKENS, _PROMPT_TOKENS = 512, 64  # of a causal LM: to learn from, and to be timed at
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
    """`labels` is "asked" where the user counts on them, and else whether there seem to be any."""

    def __init__(
        self,
        run: Run,
        name: str,
        split: Split,
        labels: bool | str,
        state: State,
        target: Target,
        config: Record,
    ) -> None:
        self._run, self._name, self._split, self._labels = run, name, split, labels
        self._state, self._target, self._config = state, target, config
        self._source = source = cast(StackSupernet, run.model)
        self._export, self._search = (state.folder / f"{x}{target.name}" for x in ("", "search-"))
        replaceable_model(self._export, overwrite=True)
        journal.check_is_free(self._search, may_have_search=True)
        state.check_same(weights=weights_fingerprint(source))
        if run.task.name == "clm" and not run.has_own_length:
            run.task.max_length = min(_BLOCK_TOKENS, source.max_length)
        self._lessons = {
            part: Lessons(
                run.task.inputs(file, run.tokenizer), source, run.tokenizer, config["seed"]
            )
            for part, file in split.files.items()
        }
        if not all(self._lessons.values()):
            raise InputError(f"{split.source} has too few rows with a text")
        self._dev_set = cache(self._read_dev_set)
        self._dev_set("testing")  # so that a fault in the labels shows now

        training, validation, _ = self._lessons.values()
        length, shapes = round(training.mean_length), Shapes(source, target.any_shape)
        if run.task.name == "clm":
            length = min(length, _PROMPT_TOKENS, source.max_length // 2)
        profile = state.folder / f"{'-'.join(['profile', *target.serving])}.csv"
        self._clock = Clock(source, shapes, target, target.length or length, profile)
        self._is_later = state.get("is_trained") and state.get("target") != target.name
        effort = state.budget * (_LATER_EFFORT if self._is_later else 1)
        self._recipe = Recipe(
            source, run.tokenizer, training, validation, shapes, self._clock, state, effort
        )

    def result(self) -> CompressResult:
        state, recipe, clock, target = self._state, self._recipe, self._clock, self._target
        size, length = target.batch_size, clock.stopwatch.length
        state.announce(f"Timing in {target.runtime}, for a batch of {size} with {length} tokens")
        clock.start(recipe.seconds("timing"))
        limit = clock.limit(target)
        say(f"The source takes {clock.source_ms:.3g} ms.")
        recipe.sort()
        if not state.get("space"):
            recipe.plan(limit)
            state.keep(target=target.name)
        clock.save_for(self._space)
        least = min(clock.share(cast(Subnet, own)) for own in self._space)
        if state.get("target") != target.name and limit < least:
            raise clock.unreachable(least, f"of the run in {state.folder}")
        if not state.get("is_trained"):
            config = self._config | {"max_seq_length": self._run.task.max_length}
            recipe.distil(
                Subnet(**state.get("subnet")), self._space, self._reserve(), config, self._notes()
            )
        state.announce("Searching")
        return self._deliver(self._within(limit) if target.max_drop is None else self._fastest())

    @cached_property
    def _space(self) -> Space:
        return parse_space(self._state.get("space"), str(self._state.folder))

    def _within(self, limit: float) -> Choice:
        """Far from what the run was aimed at, a fit may beat its subnets."""
        state, recipe = self._state, self._recipe
        if state.get("target") == self._target.name:
            limit = max(limit, self._clock.measured(Subnet(**state.get("subnet"))))
        trained = recipe.search(self._space, limit)
        trained = trained._replace(
            subnet=recipe.settled(trained.subnet, state.get("layers"), limit)
        )
        if state.get("target") == self._target.name:
            return trained
        subnet, order, gap = recipe.best_shape(limit)
        if recipe.gap(trained) <= gap:
            return trained
        return min(trained, recipe.fit(recipe.settled(subnet, order, limit)), key=recipe.gap)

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
        run, state, target, clock = self._run, self._state, self._target, self._clock
        state.announce("Measuring and exporting")
        quality = self._quality(choice, "testing")
        timings = clock.compared(choice.subnet, self._recipe.seconds("settling"))
        whole, size = (
            self._source.count_parameters(own) for own in (self._source.full_subnet, choice.subnet)
        )
        rows = [Row("source", timings[0], whole, quality.source)]
        if target.quantize:
            score = self._quality(Choice(self._source.full_subnet, self._source), "testing").result
            rows.append(Row(f"source in {target.quantize}", timings[1], whole, score))
        rows.append(Row("result", timings[-1], size, quality.result))
        findings = Findings(rows, quality, choice.subnet, choice.is_fit, clock.profile.conditions)

        library = "sentence-transformers" if self._source.has_modules else "transformers"
        card, onnx = (
            findings.card(self._name, self._split.source.name, library),
            target.runtime == "onnx",
        )
        parts = run.task, run.tokenizer, task_settings(run), self._export, onnx, True
        done = export_subnet(
            choice.model.cpu(), choice.parts[1], *parts, quantize=target.quantize, card=card
        )
        choice.model.to(self._source.device)
        clock.save_for(self._space)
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
        if is_slow or (
            target.latency_ms and timing.latency_ms > (1 + _TOLERANCE) * target.latency_ms
        ):
            doubts.append(
                "in the last timing the result missed its target; time on a quiet machine"
            )
        if target.max_drop is not None and drop > target.max_drop:
            doubts.append(
                f"the drop was within its limit in validation, but is {drop:.3g} in the test"
            )
        return doubts

    def _quality(self, choice: Choice, part: str) -> Quality:
        """A quantised model scales a whole batch, so it is scored in those that it will serve."""
        source, lessons, target = self._source, self._lessons[part], self._target
        sides = (
            _answer(source, source.full_subnet, False),
            _answer(*choice.parts, bool(target.quantize)),
        )
        size = target.batch_size if target.quantize else lessons.rows_in(_BLOCK_TOKENS)
        if dev := self._dev_set(part):
            return labelled_quality(source, *sides, dev, self._run.collate, size)
        batches = lessons.batches(self._recipe.tokens("testing"), size * lessons.mean_length)
        return unlabelled_quality(source, *sides, batches)

    def _read_dev_set(self, part: str) -> DevSet | None:
        task, config = self._run.task, self._source.config
        if self._source.predicts_words or not (self._labels or task.name == "multilabel"):
            return None
        options, problem = task.options, config.problem_type
        task.options = replace(options, validation_file=str(self._split.files[part]))
        try:
            with self._split.blaming_the_source():
                return next(iter(task.dev_sets(self._run.tokenizer).values()))
        except InputError as error:
            if self._labels == "asked":
                raise
            if self._labels:
                notify(f"the labels are not used, so quality is agreement with the source: {error}")
            self._labels = False
            return None
        finally:
            task.options, config.problem_type = options, problem  # a reranker's task sets its own

    def _notes(self) -> Record:
        """What the other commands need to score the run's subnets."""
        options, validation = self._run.options, self._split.files["validation"]
        notes = asdict(options) | {"train_file": (), "validation_file": str(validation)}
        del notes["space"]
        if options.task == "embed":
            notes["source_model"] = self._name if Path(self._name).name != IN_MEMORY else None
        elif (
            not self._source.predicts_words
            and not self._dev_set("validation")
            and options.task != "rerank"
        ):
            notes |= self._labelled_by_the_source(validation)
        return anchored(notes)

    def _labelled_by_the_source(self, file: Path) -> Record:
        """A classifier's answers stand in for labels. Other heads need the user's own."""
        if self._run.task.name not in ("text", "multilabel"):
            return {"validation_file": None}
        found = [dict(own) for own in predict(self._run, file) if own["text"] or "text_pair" in own]
        texts = [key for key in ("text", "text_pair") if key in found[0]]
        label = next(key for key in ("value", "label", "labels") if key in found[0])
        labelled = file.with_name("labelled-by-the-source.jsonl")
        write_records(labelled, ({key: own[key] for key in (*texts, label)} for own in found))
        columns = {"text_columns": texts, "label_column": label, "label_columns": ()}
        return {"validation_file": str(labelled), **columns}

    def _reserve(self) -> float:
        """The seconds that all after the training will take."""
        recipe, tests, target = self._recipe, self._lessons["testing"], self._target
        tokens = len(tests) * tests.mean_length
        tokens = tokens if self._dev_set("testing") else min(tokens, recipe.tokens("testing"))
        scorings = 1 + bool(target.quantize) + 4 * (target.max_drop is not None)
        passes = 1.7 * scorings * tokens + 6 * recipe.tokens("judging") + 6000
        exports = (
            (target.runtime == "onnx")
            * (2 + scorings * bool(target.quantize))
            * self._clock.build_seconds
        )
        return passes * recipe.pace + recipe.seconds("settling") + exports + 3


def _answer(model: StackSupernet, subnet: Subnet, quantised: bool) -> Answer:
    if quantised:
        small = model.get_active_subnet(subnet).cpu().eval()
        (call,) = in_onnx(entry_points(small.plain_model(), small), ["model"], small, True).values()
        return lambda batch: joined([*call(batch)])
    forward: Callable[..., dict[str, Tensor]] = plain_forward(model, None)

    def answer(batch: Batch) -> Tensor:
        inputs = {key: x for key, x in batch.items() if key not in model.label_names}
        return joined([*forward(inputs, subnet).values()]).float().cpu()

    return answer
