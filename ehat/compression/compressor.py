"""Takes an opened model to one target, and sums up what came of it."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from ..errors import InputError, say
from ..latency.timing import rounded
from ..models.checkpoints.export_spec import can_be_lean, is_lean, set_lean
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..training.checkpoints.resuming import progress_of, weights_fingerprint
from ..types import Record
from .data import CompressionData
from .delivery import CompressResult, Origin, deliver
from .distilling import Distillation
from .latency import LatencyModel, Measurement
from .pipeline import Pipeline
from .quality import Quality
from .report import CurvePoint
from .settings import Target
from .shaping.image_stages import ImageStages
from .shaping.language_model_stages import LanguageModelStages
from .shaping.shapes import Shapes
from .shaping.single_stack_stages import SingleStackStages
from .shaping.stages import Stages, Student
from .shaping.two_stack_shapes import TwoStackShapes
from .shaping.two_stack_stages import TwoStackStages
from .size import SizeModel, tokenizer_bytes
from .state import RUN, CompressionState
from .summary import Row, Summary

_LATER_EFFORT = 120  # seconds at most, of which the stages have their shares without training
_CURVE_SIZES, _CURVE_SPAN = 6, 5  # the latter is its fastest over its slowest, at least
_LOOSE_TIMING, _OVERSHOOT, _LATE = 0.03, 1.15, 1.1


def _kinds_for(model: Supernet) -> tuple[Any, type[Stages]]:
    """Its classes of shapes and of stages."""
    if model.is_encoder_decoder:
        return TwoStackShapes, TwoStackStages
    if model.reads_images:
        return Shapes, ImageStages
    return Shapes, LanguageModelStages if model.is_language_model else SingleStackStages


class Compressor:
    """One run of `ehat compress`, from the source's timing to the delivery."""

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
        shapes, stages = _kinds_for(self._source)
        self._shapes = shapes(self._source, lambda subnet: self._size(subnet) <= most)
        self._stages = stages(
            source=self._source,
            training=data.examples["training"],
            validation=data.examples["validation"],
            shapes=self._shapes,
            state=state,
            effort=max(state.left, 0) if state.budget else min(60 * state.minutes, _LATER_EFFORT),
        )
        data.add_targets("validation", state, self._stages.seconds("validating"))
        self._stages.validation = data.examples["validation"]
        as_given = copy.copy(self._source)
        as_given.config = copy.copy(self._source.config)
        set_lean(self._source.config, bool(target.any_shape) and self._may_be_lean)
        length = target.length or data.usual_length
        self._latency = LatencyModel(
            self._source, as_given, self._shapes, target, length, state.claimed, data.new_tokens
        )

    def result(self) -> CompressResult:
        target, state, latency = self._target, self._state, self._latency
        state.announce(
            f"Timing in {target.runtime} on the {'GPU' if latency.profiler.on_gpu else 'CPU'}, "
            f"for a batch of {target.batch_size} with {latency.profiler.length} tokens"
        )
        latency.start(self._stages.seconds("timing"))
        say(f"The source takes {rounded(latency.source_ms)} ms.")
        limit, is_met_uncut = self._limit()
        self._data.add_targets("training", state, self._stages.seconds("writing"))
        self._stages.training = self._data.examples["training"]
        self._stages.order()
        curve, pipeline = self._curve(limit), self._pipeline
        if target.max_drop is not None:
            student, quality = self._fastest_within(target.max_drop)
            return self._deliver(*pipeline.confirmed(student, None), quality, curve)
        student = pipeline.uncut if is_met_uncut else pipeline.best_within(limit)
        state.announce("Measuring")
        student, measured = pipeline.confirmed(student, limit)
        return self._deliver(student, measured, self._quality(student, "testing"), curve)

    @property
    def _may_be_lean(self) -> bool:
        """Whether a result that carries code anyway gets lean layers."""
        source, target = self._source, self._target
        is_for_cpu = target.runtime == "torch" and not target.serves_on_gpu(source.device.type)
        return is_for_cpu and can_be_lean(source.config)

    def _size_models(self) -> tuple[SizeModel, SizeModel]:
        """The size models of the source and of the result."""
        target, tokenizer = self._target, self._data.run.tokenizer
        width = 4 if target.runtime == "onnx" else self._origin.dtype.itemsize
        sized = partial(SizeModel, self._source, str(target.runtime))
        vocab_size = getattr(self._source.config, "vocab_size", 0)
        text_bytes = 0 if tokenizer is None else tokenizer_bytes(tokenizer)
        source = sized(width, vocab_size, text_bytes)
        if target.trim_vocabulary:
            trimmed = self._data.trimmed
            say(f"The vocabulary keeps {len(trimmed.kept):,} of its {vocab_size:,} pieces.")
            vocab_size, text_bytes = len(trimmed.kept), tokenizer_bytes(trimmed.tokenizer)
        return source, sized(1 if target.quantize else width, vocab_size, text_bytes)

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
        has_other_aim = target.quantize or target.trim_vocabulary or target.max_drop is not None
        if is_met and (limit or math.inf) >= 1 and not has_other_aim:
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
            distillation=Distillation(
                self._stages, config, run.tokenizer, notes, self._data.augmentation
            ),
            reserve=self._reserve,
        )

    def _fastest_within(self, most: float) -> tuple[Student, Quality]:
        """The fastest student whose drop is within the limit, also in the summary's test."""
        drops = []

        def drop_of(student: Student) -> float:
            drops.append(self._quality(student, "validation").drop)
            return drops[-1]

        is_uncut_a_gain = self._target.quantize or self._latency.uncut.share < 1
        uncut = [self._pipeline.uncut] if is_uncut_a_gain else []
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
        any_shape, tokens = bool(target.any_shape), stages.tokens("testing")
        key = " ".join(
            [*target.serving, f"any_shape={any_shape}", self._data.test_fingerprint(tokens)]
        )
        if key not in (curves := self._state.get("curves") or {}):
            self._state.announce("Fitting and timing other sizes, for the report")
            ladder = stages.untried_ladder(costs, any_shape)
            slowest = 0.8 * costs.of(self._shapes.full)
            fastest = min(slowest / _CURVE_SPAN, 0.8 * (limit or slowest))
            fastest = max(fastest, costs.of(self._shapes.smallest(any_shape)))
            subnets = [*dict.fromkeys(map(ladder, np.geomspace(slowest, fastest, _CURVE_SIZES)))]
            timings, curves[key] = self._latency.time_once(subnets, stages.seconds("timing")), []
            for fit, timing in zip(stages.fits(subnets, "curve"), timings, strict=True):
                quality = self._data.plain_quality(fit.model, tokens)
                point = CurvePoint(
                    shape=str(fit.subnet),
                    speedup=1 / timing.share,
                    parameters=fit.model.count_parameters(),
                    score=quality.result,
                    error=quality.error,
                )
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
        self._state.announce("Exporting")
        summary = Summary(
            rows=self._rows(student, measured, quality),
            quality=quality,
            weights=self._weights_of(student),
            conditions=self._latency.profile.conditions,
            notes=self._notes(),
            warnings=[*quality.warnings, *self._warnings(student, measured)],
        )
        if student.run == RUN:
            self._latency.save_for(student.model.full_subnet, measured)
        return deliver(
            student,
            summary,
            curve=curve,
            data=self._data,
            origin=self._origin,
            target=self._target,
            folder=self._state.folder,
        )

    def _rows(self, student: Student, measured: Measurement, quality: Quality) -> list[Row]:
        """The summary's rows, at the speed that the machine had for the result's timing."""
        full, source_ms = self._shapes.full, measured.latency_ms / measured.share

        def row(
            name: str, subnet: Architecture, share: float, size: SizeModel, score: float
        ) -> Row:
            parameters = self._source.count_parameters(subnet)
            return Row(name, subnet, share * source_ms, parameters, size(subnet) / 1e6, score)

        rows = [row("source", full, 1, self._source_size, quality.source)]
        if quantize := self._target.quantize:
            share, score = self._latency.uncut.share, quality.result
            if student.subnet != full:
                score = self._quality(self._pipeline.uncut, "testing").result
            rows.append(row(f"source in {quantize}", full, share, self._size, score))
        elif is_lean(self._source.config) and student.subnet != full:
            latency_ms = self._latency.uncut.share * source_ms
            rows.append(rows[0]._replace(name="source with lean layers", latency_ms=latency_ms))
        return [*rows, row("result", student.subnet, measured.share, self._size, quality.result)]

    def _best_step(self, student: Student) -> int | None:
        """The best step of the target's run, if the student is that run's."""
        run = self._state.runs.get(self._target.name)
        if run is None or run.folder != student.run:
            return None
        return progress_of(self._state.folder / run.folder).best_step

    def _weights_of(self, student: Student) -> str:
        if student.subnet == self._shapes.full:
            return "needed no cut"
        if self._best_step(student) == 0:
            return "weights fitted to it, which training did not improve"
        return "weights distilled from it" if student.is_trained else "weights fitted to it"

    def _notes(self) -> list[str]:
        if is_lean(self._source.config):
            return [
                "The result's lean layers need transformers 5, fp32 and no gradients. Their gain "
                "depends on the processor and on the batch."
            ]
        ratio = (self._state.get("any_shape_ratios") or {}).get(self._target.name, 1)
        if self._target.any_shape or ratio >= 1:
            return []
        return [
            f"Before training, a shape from --any_shape had {ratio:.2f} times this one's "
            f"divergence from the source."
            + (" Its lean layers would make it faster too." if self._may_be_lean else "")
        ]

    def _warnings(self, student: Student, measured: Measurement) -> Iterator[str]:
        target, state, best_step = self._target, self._state, self._best_step(student)
        yield from (*(state.get("warnings") or ()), *self._data.warnings)
        resumed_at = self._pipeline.distillation.resumed_at
        if resumed_at is not None and best_step is not None and best_step <= resumed_at:
            yield "the further --minutes gained nothing, so the weights are as before"
        if measured.error > _LOOSE_TIMING:
            yield f"the speed-up is uncertain by {measured.error:.0%}; try a quiet machine"
        is_another_targets = student.run is not None and best_step is None
        has_a_reason = target.size_mb or is_another_targets or student.subnet == self._shapes.full
        if target.speedup and not has_a_reason and 1 / measured.share > _OVERSHOOT * target.speedup:
            yield "no shape was measured nearer to the target, so the result is faster"
        if self._has_budget and state.spent > _LATE * 60 * state.minutes:
            yield "the budget was too short for this model; more --minutes train it further"
