"""Latencies as shares of the source's in fp32, which is timed in turn with everything else."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import median, stdev
from typing import NamedTuple

import numpy as np
import psutil
import torch

from ..errors import InputError, say
from ..latency.predictor import fit_costs
from ..latency.profile_file import Profile, read_profile, subject_of
from ..latency.profiler import Profiler
from ..latency.settings import TimingOptions
from ..latency.timing import Timing, Workload, rounded, time_workloads
from ..models.checkpoints.export_spec import is_lean
from ..models.supernet import Supernet
from ..process import using_threads
from ..progress_bars import bar
from ..spaces import Architecture, SearchSpace
from .settings import Target
from .shaping.costs import SublayerCosts
from .shaping.shapes import Ladder, Shapes
from .shaping.two_stack_shapes import TwoStackShapes

_LEAST_REPEATS, _MOST_REPEATS = 3, 30
_CALLS_PER_REPEAT = 2  # in the source's time, with its own turns and the warm-up
_LEAST_ROUNDS, _MOST_ROUNDS, _FIRM = 2, 8, 0.01  # of a measurement, and its relative standard error
# A shape is settled once it uses between the first of these shares of its limit, and all of it.
_SLACK, _AIM = 0.95, 0.98
_LONGEST_STEP, _MOST_STEPS, _MOST_MEASURED = 1.25, 40, 5
_LEAST_EXPONENT = 0.05  # of the resolution, which noise may make seem free too
_LOAD_SECONDS, _COPIES = 0.5, 3


class Measurement(NamedTuple):
    share: float
    latency_ms: float
    spread_ms: float
    error: float  # the share's standard error, relative to it


class LatencyModel:
    """Times a few anchor shapes of the model, whose `costs` stand for all others until one is
    chosen. The `source` has the same weights, in the code that the user has now."""

    build_seconds = 0.0  # that it took to make the source ready for its runtime

    def __init__(
        self,
        model: Supernet,
        source: Supernet,
        shapes: Shapes | TwoStackShapes,
        target: Target,
        length: int,
        claim: Callable[[str], Path],
        new_tokens: int | None = None,
    ) -> None:
        self._model, self._shapes = model, shapes
        has_same_code = is_lean(model.config) == is_lean(source.config)
        self._uncut_is_source = has_same_code and not target.quantize

        def profiler(timed: Supernet, dtype: str) -> Profiler:
            served = {"runtime": target.runtime, "batch_size": target.batch_size}
            served |= {"new_tokens": new_tokens, "num_beams": target.num_beams}
            options = TimingOptions.of(served | {"length": length, "dtype": dtype})
            on_gpu = target.serves_on_gpu(model.device.type)
            return Profiler(timed, shapes.full, options, length, on_gpu)

        self.profiler = profiler(model, target.quantize or "fp32")
        self._in_fp32 = profiler(source, "fp32")
        self._workload = lru_cache(2)(self.profiler.workload)
        here, name = self.profiler.conditions(), "-".join(["profile", *target.serving])
        path = claim(f"{name}.csv")
        if path.exists() and read_profile(path).conditions["backend"] != here["backend"]:
            path = claim(f"{name}-{here['backend'] or 'stock'}.csv")  # another run needs that one
        self.profile = Profile(path, here | subject_of(model, SearchSpace.of(shapes.anchors())))
        if path.exists() and (stored := read_profile(path)).conditions.items() >= here.items():
            self.profile = stored

    def start(self, seconds: float) -> None:
        """Times the source, and the anchors unless the profile has them, in about so long."""
        timings = self.profile.timings
        anchors: Sequence[Architecture] = self._shapes.anchors()
        self.uncut = self.measure(self._shapes.full, seconds / len(anchors))
        self._workload.cache_clear()  # or a whole model's copy would stay through the ordering
        self.source_ms = self.uncut.latency_ms / self.uncut.share
        timings.setdefault(anchors[0], Timing(self.uncut.latency_ms, self.uncut.spread_ms))
        if missing := [anchor for anchor in anchors if anchor not in timings]:
            timings |= zip(
                missing, map(self._as_row, self.time_once(missing, seconds)), strict=True
            )
            self.profile.save(self._model)
        full = self._shapes.full
        coarse = next((x for x in anchors if x.resolution != full.resolution), None)
        anchors = [anchor for anchor in anchors if anchor is not coarse]
        latencies = np.array([timings[anchor].latency_ms for anchor in anchors])
        terms = np.array([*map(SublayerCosts.terms, anchors)], float)
        costs = fit_costs(terms, latencies * self.uncut.share / latencies[0])
        # Noise may make width seem free, and then nothing would choose among widths.
        units = slice(-(len(costs) // 2), None)
        costs[units] = np.maximum(costs[units], 0.01 * self.uncut.share / terms[0, units])
        fixed, *running = costs[: units.start].tolist()
        self.costs = SublayerCosts(fixed, running, costs[units].tolist())
        if coarse and coarse.resolution and full.resolution:
            saving = timings[coarse].latency_ms / latencies[0]
            exponent = max(math.log(saving, coarse.resolution / full.resolution), _LEAST_EXPONENT)
            self.costs = self.costs._replace(resolution=full.resolution, exponent=exponent)

    def check_can_reach(self, limit: float, any_shape: bool, seconds: float) -> None:
        smallest = self._shapes.smallest(any_shape)
        is_doubtful = self.costs.of(smallest) > limit / 2
        if is_doubtful and (share := self.measure(smallest, seconds, limit).share) > limit:
            raise self._unreachable(share, any_shape)

    def time_once(self, subnets: Sequence[Architecture], seconds: float) -> list[Measurement]:
        measurements = list[Measurement]()
        for group in self.profiler.memory_groups(subnets):
            workloads = [*map(self.profiler.workload, bar("Building subnets", group))]
            source, *others = self._timed(workloads, seconds * len(group) / len(subnets))
            measurements += (
                Measurement(x.latency_ms / source.latency_ms, x.latency_ms, x.spread_ms, math.nan)
                for x in others
            )
        return measurements

    def measure(
        self, subnet: Architecture, seconds: float, limit: float | None = None
    ) -> Measurement:
        """Times it again until its share is firm, or is clearly far from the `limit`."""
        is_source = subnet == self._shapes.full and self._uncut_is_source
        workloads, rounds = [] if is_source else [self._workload(subnet)], []
        while True:
            rounds.append(self._timed(workloads, seconds / _LEAST_ROUNDS))
            shares = [timings[-1].latency_ms / timings[0].latency_ms for timings in rounds]
            if len(rounds) < _LEAST_ROUNDS:
                continue
            share = median(shares)
            error = stdev(shares) / math.sqrt(len(shares)) / share
            is_far = limit is not None and abs(math.log(share / limit)) > 1 - _SLACK + 4 * error
            if error <= _FIRM or is_far or len(rounds) == _MOST_ROUNDS:
                source_ms = median(timings[0].latency_ms for timings in rounds)
                return Measurement(share, share * source_ms, rounds[-1][-1].spread_ms, error)

    def measure_anew(self, subnet: Architecture, seconds: float, limit: float) -> Measurement:
        """Measures a subnet. Where its weights happen to lie can bias all of its timings, so a miss
        must stand for the median of several copies of both sides."""
        measurements = [self.measure(subnet, seconds)]
        while measurements[0].share > limit and len(measurements) < _COPIES:
            self._workload.cache_clear()
            del self._source
            measurements.append(self.measure(subnet, seconds))
        return sorted(measurements)[len(measurements) // 2]

    def settled(self, ladder: Ladder, limit: float, seconds: float) -> Architecture:
        """The ladder's largest shape that is measured to be within the limit. Steps are short, so
        that one disturbed timing cannot send the search far astray."""
        measured, within = dict[Architecture, float](), list[Architecture]()
        low, high, budget = 0.0, math.inf, _AIM * limit
        for _ in range(_MOST_STEPS):
            if (subnet := ladder(budget)) not in measured:
                measured[subnet] = self.measure(subnet, seconds, limit).share
            if (share := measured[subnet]) <= limit:
                within.append(subnet)
            if _SLACK * limit <= share <= limit or (within and len(measured) >= _MOST_MEASURED):
                break
            low, high = (low, budget) if share > limit else (budget, high)
            budget *= min(max(_AIM * limit / share, 1 / _LONGEST_STEP), _LONGEST_STEP)
            budget = budget if low < budget < high else math.sqrt(low * high)
        if not within:
            raise self._unreachable(min(measured.values()), any_shape=True)
        return max(within, key=self.costs.of)

    def save_for(self, subnet: Architecture, measured: Measurement) -> None:
        """Saves the profile as `ehat profile` would for a run of that one shape."""
        profile = self.profile
        pace = profile.timings.setdefault(subnet, self._as_row(measured)).latency_ms
        profile.conditions |= subject_of(self._model, SearchSpace.of([subnet]))
        profile.timings = {key: x._replace(yardstick_ms=pace) for key, x in profile.timings.items()}
        profile.save(self._model)

    def _as_row(self, measured: Measurement) -> Timing:
        """A profile's row, at the speed that the machine had for its uncut one."""
        uncut = self.profile.timings[self._shapes.full]
        scale = uncut.latency_ms * measured.share / self.uncut.share / measured.latency_ms
        times = (round(scale * ms, 4) for ms in (measured.latency_ms, measured.spread_ms))
        return Timing(*times)._replace(yardstick_ms=uncut.yardstick_ms)

    def _unreachable(self, least: float, any_shape: bool) -> InputError:
        return InputError(
            f"the target is out of reach: the smallest shape is {1 / least:.1f} times as fast as "
            f"the source, at {rounded(least * self.source_ms)} ms against {rounded(self.source_ms)}"
            + ("" if any_shape else "; --any_shape has smaller ones")
        )

    @cached_property
    def _source(self) -> Workload:
        start, workload = time.perf_counter(), self._in_fp32.workload(self._shapes.full)
        self.build_seconds = time.perf_counter() - start
        return workload

    @cached_property
    def _source_seconds(self) -> float:
        (timing,) = time_workloads([self._source], self._source, 1, self.profiler.on_gpu)
        return timing.latency_ms / 1e3

    def _timed(self, workloads: Sequence[Workload], seconds: float) -> list[Timing]:
        """Times the workloads in turn with the source, whose timing comes first."""
        workloads = [self._source, *workloads]
        repeats = int(seconds / (len(workloads) * _CALLS_PER_REPEAT * self._source_seconds))
        repeats = min(max(repeats, _LEAST_REPEATS), _MOST_REPEATS)
        return time_workloads(workloads, self._source, repeats, self.profiler.on_gpu)


@contextmanager
def on_idle_cores() -> Iterator[None]:
    """Uses no more threads than there are idle cores. Threads that share a core with another
    process wait for it at every barrier, so a timing would count operators and not their work."""
    before = threads = torch.get_num_threads()
    if before > 1:
        loads = psutil.cpu_percent(_LOAD_SECONDS, percpu=True)
        affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
        usable = [loads[core] for core in affinity() if core < len(loads)] if affinity else loads
        threads = min(max(round(len(usable) - sum(usable) / 100), 1), before)
    if threads < before:
        say(f"Other processes are busy, so eHAT uses {threads} of its {before} threads.")
    with using_threads(threads):
        yield
