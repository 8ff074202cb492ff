"""Takes an opened model to one target, and writes what came of it."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..compression.distilling import Distillation
from ..compression.latency import LatencyModel, Measurement
from ..compression.pacing import progress_of
from ..compression.pipeline import Pipeline
from ..compression.quality import Quality
from ..compression.report import CurvePoint, write_report
from ..compression.settings import Target
from ..compression.shapes import Shapes
from ..compression.size import SizeModel, served_bytes, tokenizer_bytes
from ..compression.stages import Stages, Student
from ..compression.state import RUN, CompressionState
from ..compression.summary import Row, Summary
from ..errors import InputError, say
from ..exporting.onnx_files import onnx_file_name
from ..exporting.snippets import as_program, loading_call, onnx_loading_call
from ..exporting.writer import export_subnet, loader_name
from ..models.model_files import WEIGHTS_FILE
from ..searching.latency.timing import rounded
from ..spaces import Subnet
from ..training.resuming import weights_fingerprint
from ..types import Record
from .compression_data import CompressionData, answer_of
from .exporting import task_settings

_LATER_EFFORT = 120  # seconds at most, of which the stages have their shares without training
_CURVE_SIZES, _CURVE_SPAN = 6, 5  # the latter is its fastest over its slowest, at least
_LOOSE_TIMING, _OVERSHOOT, _LATE = 0.03, 1.15, 1.1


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
    size_mb: float
    loading_call: str  # Python that loads the file that was timed


class Origin(NamedTuple):
    """Of the model that the user gave."""

    name: str  # of its files, which for one in memory are a copy
    card: str  # where its model card is
    dtype: torch.dtype
    has_learned: bool  # another task


class Compression:
    def __init__(
        self,
        data: CompressionData,
        origin: Origin,
        state: CompressionState,
        target: Target,
        config: Record,
    ) -> None:
        self._data, self._origin, self._state, self._target = data, origin, state, target
        self._source, self._config, self._has_budget = data.source, config, state.budget > 0
        state.check_same(weights=weights_fingerprint(self._source))
        if (run := state.runs.get(target.name)) and run.any_shape != target.any_shape:
            raise state.differs_in(f"any_shape for {target.name}")

        self._source_size, self._size = self._size_models()
        most = 1e6 * (target.size_mb or math.inf)
        self._shapes = Shapes(self._source, lambda subnet: self._size(subnet) <= most)
        profile = state.profile(f"{'-'.join(['profile', *target.serving])}.csv")
        length = target.length or data.usual_length
        self._latency = LatencyModel(self._source, self._shapes, target, length, profile)
        self._stages = Stages(
            source=self._source,
            training=data.examples["training"],
            validation=data.examples["validation"],
            shapes=self._shapes,
            state=state,
            effort=max(state.left, 0) if state.budget else min(60 * state.minutes, _LATER_EFFORT),
        )

    def result(self) -> CompressResult:
        target, state, latency = self._target, self._state, self._latency
        state.announce(
            f"Timing in {target.runtime} on the {'GPU' if latency.stopwatch.on_gpu else 'CPU'}, "
            f"for a batch of {target.batch_size} with {latency.stopwatch.length} tokens"
        )
        latency.start(self._stages.seconds("timing"))
        say(f"The source takes {rounded(latency.source_ms)} ms.")
        limit, is_met_uncut = self._limit()
        self._stages.order()
        self._data.scorer("testing", self._stages.tokens("testing"))
        curve, pipeline = self._curve(limit), self._pipeline
        if target.max_drop is not None:
            student, quality = self._fastest_within(target.max_drop)
            return self._deliver(*pipeline.confirmed(student, None), quality, curve)
        student = pipeline.uncut if is_met_uncut else pipeline.best_within(limit)
        state.announce("Measuring")
        student, measured = pipeline.confirmed(student, limit)
        return self._deliver(student, measured, self._quality(student, "testing"), curve)

    def _size_models(self) -> tuple[SizeModel, SizeModel]:
        """Of the source, and of the result."""
        target, tokenizer = self._target, self._data.run.tokenizer
        width = 4 if target.runtime == "onnx" else self._origin.dtype.itemsize
        sized = partial(SizeModel, self._source, str(target.runtime))
        words, text_bytes = self._source.config.vocab_size, tokenizer_bytes(tokenizer)
        source = sized(width, words, text_bytes)
        if target.trim_vocabulary:
            trimmed = self._data.trimmed
            say(f"The vocabulary keeps {len(trimmed.kept):,} of its {words:,} pieces.")
            words, text_bytes = len(trimmed.kept), tokenizer_bytes(trimmed.tokenizer)
        return source, sized(1 if target.quantize else width, words, text_bytes)

    def _limit(self) -> tuple[float | None, bool]:
        """The share of the source's latency that the target allows, and whether that needs no cut.
        A target that no shape can meet is refused."""
        target, shapes, latency, limit = self._target, self._shapes, self._latency, None
        if not shapes.is_small_enough(smallest := shapes.smallest(bool(target.any_shape))):
            raise InputError(
                f"the target is out of reach: the smallest shape takes "
                f"{rounded(self._size(smallest) / 1e6)} MB; try --trim_vocabulary or --quantize"
            )
        if target.speedup or target.latency_ms:
            limit = 1 / (target.speedup or latency.source_ms / (target.latency_ms or 1))
            latency.check_can_reach(limit, bool(target.any_shape), self._stages.seconds("settling"))
        is_met = latency.uncut.share <= (limit or math.inf) and shapes.is_small_enough(shapes.full)
        if is_met and not (
            target.quantize or target.trim_vocabulary or target.max_drop is not None
        ):
            raise InputError(
                f"the source takes {rounded(latency.source_ms)} ms and "
                f"{rounded(self._size(shapes.full) / 1e6)} MB, which is within the limit"
            )
        return limit, is_met

    @cached_property
    def _pipeline(self) -> Pipeline:
        target, run = self._target, self._data.run
        config = self._config | {"max_seq_length": run.task.max_length}
        notes = partial(self._data.notes, self._origin.name)
        is_for_speed = target.speedup or target.latency_ms or target.max_drop is not None
        return Pipeline(
            target=target,
            stages=self._stages,
            latency=self._latency,
            costs=self._latency.costs if is_for_speed else self._size.costs(),
            distillation=Distillation(self._stages, config, run.tokenizer, notes),
            reserve=self._reserve,
        )

    def _fastest_within(self, most: float) -> tuple[Student, Quality]:
        """Its drop must be within the limit in the test too, which is what the summary states."""
        drops = []

        def drop_of(student: Student) -> float:
            drops.append(self._quality(student, "validation").drop)
            return drops[-1]

        uncut = [self._pipeline.uncut] if self._target.quantize else []
        for student in chain(self._pipeline.fastest(drop_of, most), uncut):
            if (quality := self._quality(student, "testing")).drop <= most:
                return student, quality
            drops[-1:] = [quality.drop]
        raise InputError(
            f"no shape loses as little as {most:g}; the least is {min(drops):.3g}. The run is "
            f"kept, so another --max_drop or a --speedup needs no training"
        )

    def _curve(self, limit: float | None) -> list[CurvePoint]:
        """Quick fits of other sizes, which later targets of the same kind share."""
        stages, target, costs = self._stages, self._target, self._latency.costs
        scorer, any_shape = self._data.scorer("testing", 0), bool(target.any_shape)
        key = " ".join([*target.serving, f"any_shape={any_shape}", scorer.fingerprint])
        if key not in (curves := self._state.get("curves") or {}):
            self._state.announce("Fitting and timing other sizes, for the report")
            unlimited = Shapes(self._source, lambda _: True)
            ladder = stages.ladder_below(costs, unlimited.full, any_shape, unlimited)
            slowest = 0.8 * costs.of(unlimited.full)
            fastest = min(slowest / _CURVE_SPAN, 0.8 * (limit or slowest))
            fastest = max(fastest, costs.of(unlimited.smallest(any_shape)))
            subnets = [*dict.fromkeys(map(ladder, np.geomspace(slowest, fastest, _CURVE_SIZES)))]
            shares, curves[key] = self._latency.shares(subnets, stages.seconds("timing")), []
            for (subnet, model, *_), share in zip(
                stages.fits(subnets, "curve"), shares, strict=True
            ):
                quality = scorer(answer_of(model, quantised=False))
                size = model.count_parameters()
                point = CurvePoint(str(subnet), 1 / share, size, quality.result, quality.error)
                curves[key].append(point._asdict())
            self._state.keep(curves=curves)
        return [CurvePoint(**point) for point in curves[key]]

    def _quality(self, student: Student, part: str) -> Quality:
        student.model.round_to(self._origin.dtype)
        return self._data.quality(student.model, part, self._target, self._stages.tokens("testing"))

    def _reserve(self) -> float:
        """The seconds that all after the training will take, up to half of those that are left."""
        stages, target, data = self._stages, self._target, self._data
        rows = data.rows_to_score("testing", stages.tokens("testing"))
        scorings = 1 + bool(target.quantize) + 2 * (target.max_drop is not None)
        tokens = 0.6 * scorings * rows * data.examples["testing"].mean_length
        tokens += stages.tokens("validating") + 4000
        builds = (2 + scorings * bool(target.quantize)) * self._latency.build_seconds
        seconds = tokens * stages.pace + 3 * stages.seconds("settling") + builds
        return min(seconds, self._state.left / 2)

    def _deliver(
        self, student: Student, measured: Measurement, quality: Quality, curve: Sequence[CurvePoint]
    ) -> CompressResult:
        run, target, origin, folder = self._data.run, self._target, self._origin, self._state.folder
        self._state.announce("Exporting")
        rows = self._source_rows(quality, measured)
        model, tokenizer = student.model.cpu(), run.tokenizer
        if target.trim_vocabulary:
            model, tokenizer = self._data.trimmed.applied_to(model), self._data.trimmed.tokenizer
        file, is_remote, summaries = WEIGHTS_FILE, bool(model.plain_twin().files), []
        if target.runtime == "onnx":
            timed = "decoder" if model.auto_class == "CausalLM" else "model"
            file = onnx_file_name(timed, quantised=bool(target.quantize))

        def call(path: Path) -> str:
            if target.runtime == "onnx":
                return onnx_loading_call(path / file)
            return loading_call(path, loader_name(model), is_remote, origin.dtype != torch.float32)

        def add_card(draft: Path) -> None:
            if (megabytes := served_bytes(draft, file) / 1e6) > (target.size_mb or math.inf):
                raise InputError(f"the result takes {megabytes:.4g} MB; ask for a smaller size")
            size = model.count_parameters()
            row = Row(
                "result", student.subnet, measured.latency_ms, size, megabytes, quality.result
            )
            summaries.append(summary := self._summary([*rows, row], student, measured, quality))
            card = summary.card(
                source=origin.card,
                data=self._data.split.source.name,
                library="sentence-transformers" if model.has_modules else "transformers",
                snippet=as_program(call(Path(target.name))),
                is_new_task=origin.has_learned,
            )
            (draft / "README.md").write_text(card, encoding="utf-8")

        done = export_subnet(
            model,
            model.full_subnet,
            folder / target.name,
            task=run.task,
            tokenizer=tokenizer,
            settings=task_settings(run),
            overwrite=True,
            dtype=origin.dtype,
            onnx=target.runtime == "onnx",
            quantize=target.quantize,
            finish=add_card,
        )
        if student.run == RUN:
            self._latency.save_for(student.model, measured.share)
        (summary,) = summaries
        report = write_report(
            folder / f"search-{target.name}",
            title=f"{Path(origin.card).name}, compressed to {target.name}",
            summary=summary,
            curve=curve,
            subnet=student.model.full_subnet if student.run else student.subnet,
            snippet=as_program(call(done.path)),
        )
        return CompressResult(
            path=done.path,
            subnet=student.subnet,
            speedup=summary.speedup,
            latency_ms=measured.latency_ms,
            metric=quality.metric,
            source_score=quality.source,
            score=quality.result,
            error=quality.error,
            report=report,
            loader=done.loader,
            needs_remote_code=done.needs_remote_code,
            summary=summary.text(),
            warnings=[*summary.warnings],
            size_mb=summary.rows[-1].megabytes,
            loading_call=call(done.path),
        )

    def _source_rows(self, quality: Quality, measured: Measurement) -> list[Row]:
        """At the speed that the machine had for the result's timing."""
        full, source_ms = self._shapes.full, measured.latency_ms / measured.share
        parameters, megabytes = self._source.count_parameters(), self._source_size(full) / 1e6
        rows = [Row("source", full, source_ms, parameters, megabytes, quality.source)]
        if quantize := self._target.quantize:
            score = self._quality(self._pipeline.uncut, "testing").result
            milliseconds, megabytes = self._latency.uncut.share * source_ms, self._size(full) / 1e6
            rows.append(
                Row(f"source in {quantize}", full, milliseconds, parameters, megabytes, score)
            )
        return rows

    def _summary(
        self, rows: Sequence[Row], student: Student, measured: Measurement, quality: Quality
    ) -> Summary:
        target, state, notes = self._target, self._state, []
        warnings = [*(state.get("warnings") or ()), *self._data.warnings, *quality.warnings]
        weights = "weights distilled from it" if student.is_trained else "weights fitted to it"
        if student.subnet == self._shapes.full:
            weights = "needed no cut"
        own_run = state.runs.get(target.name)
        is_own = own_run is not None and own_run.folder == student.run
        if student.run and is_own:
            best = progress_of(state.folder / student.run).best_step
            weights = weights if best else "weights fitted to it, which training did not improve"
            if (first := self._pipeline.distillation.resumed_at) is not None and best <= first:
                warnings.append(
                    "the further --minutes gained nothing, so the weights are as before"
                )
        ratio = (state.get("any_shape_ratios") or {}).get(target.name, 1)
        if not target.any_shape and ratio < 1:
            notes.append(
                f"Before training, a shape from --any_shape had {ratio:.2f} times this one's "
                f"divergence from the source."
            )
        if measured.error > _LOOSE_TIMING:
            warnings.append(
                f"the speed-up is uncertain by {measured.error:.0%}; try a quiet machine"
            )
        is_by_choice = target.size_mb or weights == "needed no cut" or (student.run and not is_own)
        if target.speedup and not is_by_choice and 1 / measured.share > _OVERSHOOT * target.speedup:
            warnings.append("no shape was measured nearer to the target, so the result is faster")
        if self._has_budget and state.spent > _LATE * 60 * state.minutes:
            warnings.append(
                "the budget was too short for this model; more --minutes train it further"
            )
        return Summary(
            rows=rows,
            quality=quality,
            weights=weights,
            conditions=self._latency.profile.conditions,
            notes=notes,
            warnings=warnings,
        )
