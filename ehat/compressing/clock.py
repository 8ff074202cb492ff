"""Latencies as shares of the source's, which is timed in turn with everything else."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path

from ..bars import bar
from ..errors import InputError
from ..models.stack import StackSupernet
from ..searching.latency.predictor import fitted_latency
from ..searching.latency.profile_csv import Profile, read_profile, subject_of
from ..searching.latency.stopwatch import Stopwatch
from ..searching.latency.timing import Timing, Workload, rounded, time_workloads
from ..searching.settings import TimingOptions
from ..spaces import Architecture, SearchSpace, Space, Subnet
from .settings import Target
from .shapes import Outline, Shapes

_LEAST_REPEATS, _MOST_REPEATS = 3, 60
_CALLS_PER_REPEAT = 2  # in the source's time, with its own turns and the warm-up
_ROUNDS, _SLACK = 4, 0.97  # of timing a winner, until it uses this much of its limit


class Clock:
    """A few anchors are timed, and a model of their latencies stands for all other shapes."""

    build_seconds = 0.0  # that it took to make the source ready for its runtime

    def __init__(
        self, model: StackSupernet, shapes: Shapes, target: Target, length: int, path: Path
    ) -> None:
        self._model, self._shapes = model, shapes
        served = {"runtime": target.runtime, "batch_size": target.batch_size}
        options = TimingOptions.of(served | {"length": length, "dtype": target.quantize or "fp32"})
        on_gpu = model.device.type == "cuda"
        self.stopwatch = Stopwatch(model, shapes.full, options, length, on_gpu)
        self._workload = lru_cache(2)(self.stopwatch.workload)
        here = self.stopwatch.conditions()
        self.profile = Profile(path, here | subject_of(model, SearchSpace.of(shapes.anchors())))
        if path.exists() and (stored := read_profile(path)).conditions.items() >= here.items():
            self.profile = stored

    def start(self, seconds: float) -> None:
        """Times the anchors, unless the profile has them, in about so many seconds."""
        timings, full = self.profile.timings, self._shapes.full
        anchors = self._shapes.anchors()
        if any(own not in timings for own in anchors):
            timings.clear()
            missing = [own for own in anchors if own != full]
            for group in self.stopwatch.fitting_together(missing):
                workloads = [*map(self.stopwatch.workload, bar("Building subnets", group))]
                found = self._timed([self._source, *workloads], seconds * len(group) / len(missing))
                self._note(group, found)
            self.profile.save(self._model)
        self.source_ms, self.predict_ms = timings[full].latency_ms, fitted_latency(self.profile)

    def share(self, subnet: Subnet) -> float:
        """As predicted."""
        return self.predict_ms(subnet) / self.source_ms

    def limit(self, target: Target) -> float:
        """The share that the target allows. One that no shape can meet is refused."""
        anchors, timings = self._shapes.anchors(), self.profile.timings
        least = min(timings[own].latency_ms for own in anchors) / self.source_ms
        if target.max_drop is not None:
            return max(1 / 2, least**0.5)
        limit = 1 / target.speedup if target.speedup else (target.latency_ms or 0) / self.source_ms
        if limit < least:
            raise self.unreachable(least)
        if limit >= 1:
            raise InputError(
                f"the source takes {rounded(self.source_ms)} ms, which is within the limit"
            )
        return limit

    def unreachable(self, least: float, which: str = "that eHAT cuts") -> InputError:
        return InputError(
            f"the target is out of reach: the smallest shape {which} is {1 / least:.1f} times as "
            f"fast as the source, at {rounded(least * self.source_ms)} ms against "
            f"{rounded(self.source_ms)}"
        )

    def settled(self, subnet: Subnet, order: Sequence[int], limit: float, seconds: float) -> Subnet:
        """The widest like it that is measured to be within the limit. Where none is, it loses the
        last layers of the `order`."""
        shapes, tried = self._shapes, dict[Subnet, float]()
        outlines = [own := shapes.outline_of(subnet)]
        outlines += (
            Outline(tuple(sorted(order[:depth])), own.key_heads)
            for depth in reversed(shapes.depths)
            if depth < subnet.num_layers
        )
        outlines.append(outlines[-1]._replace(key_heads=shapes.key_heads[0]))
        while subnet not in tried:
            tried[subnet] = share = self._time(subnet, seconds / 2)
            within = [own for own in tried if tried[own] <= limit]
            if within and (_SLACK * limit <= share <= limit or len(tried) >= _ROUNDS):
                break
            bound = limit * self.share(subnet) / share
            found = (shapes.widest(x, lambda own: self.share(own) <= bound) for x in outlines)  # noqa: B023
            subnet = next(filter(None, found), shapes.subnet(outlines[-1], shapes.ffn_sizes[0]))
        return (
            max(within, key=lambda own: own.bulk) if within else min(tried, key=tried.__getitem__)
        )

    def compared(self, subnet: Subnet, seconds: float) -> list[Timing]:
        """New timings of the source and the subnet. Where they are quantised, the source's in fp32
        comes first."""
        workloads, settings = [self._source, self._workload(subnet)], self.stopwatch.settings
        if settings.dtype != "fp32":
            plain = TimingOptions.of(asdict(settings) | {"dtype": "fp32"})
            full = self._shapes.full
            workloads.insert(0, Stopwatch(self._model, full, plain, 0, False).workload(full))
        return self._timed(workloads, seconds)

    def save_for(self, space: Space) -> None:
        """As `ehat profile` would write it for that space, whose smallest is then the yardstick."""
        profile, pace = self.profile, round(self.predict_ms(space.smallest), 4)
        profile.conditions |= subject_of(self._model, space)
        profile.timings = {key: x._replace(yardstick_ms=pace) for key, x in profile.timings.items()}
        profile.save(self._model)

    def measured(self, subnet: Subnet) -> float:
        """Its share, if it has been timed, and else as predicted."""
        timing = self.profile.timings.get(subnet)
        return timing.latency_ms / self.source_ms if timing else self.share(subnet)

    @cached_property
    def _source(self) -> Workload:
        start, workload = time.perf_counter(), self.stopwatch.workload(self._shapes.full)
        self.build_seconds = time.perf_counter() - start
        return workload

    @cached_property
    def _source_seconds(self) -> float:
        (timing,) = time_workloads([self._source], self._source, 1, self.stopwatch.on_gpu)
        return timing.latency_ms / 1e3

    def _timed(self, workloads: Sequence[Workload], seconds: float) -> list[Timing]:
        repeats = int(seconds / (len(workloads) * _CALLS_PER_REPEAT * self._source_seconds))
        repeats = min(max(repeats, _LEAST_REPEATS), _MOST_REPEATS)
        return time_workloads(workloads, self._source, repeats, self.stopwatch.on_gpu)

    def _time(self, subnet: Subnet, seconds: float) -> float:
        if subnet not in self.profile.timings:
            self._note([subnet], self._timed([self._source, self._workload(subnet)], seconds))
            self.profile.save(self._model)
        return self.measured(subnet)

    def _note(self, subnets: Sequence[Architecture], found: Sequence[Timing]) -> None:
        """At the speed that the machine had for the source's row. Its own timing comes first."""
        whole = self.profile.timings.setdefault(self._shapes.full, found[0])
        scale = whole.latency_ms / found[0].latency_ms
        for subnet, own in zip(subnets, found[1:], strict=True):
            times = round(scale * own.latency_ms, 4), round(scale * own.spread_ms, 4)
            self.profile.timings[subnet] = Timing(*times, yardstick_ms=whole.yardstick_ms)
