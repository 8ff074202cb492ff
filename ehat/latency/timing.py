"""Times several workloads so that drift hits them alike."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import median_filter
from scipy.stats import iqr

from ..process import without_collecting
from ..progress_bars import bar

Workload = Callable[[], Iterator[object]]
"""One call of a model. It yields at its end. If it decodes, it first yields after its encoder,
and may do so after each step."""

WARM_UPS = 5
_ENDED = object()
_SMOOTHED_BURSTS = 9
_MOST_NOISE = 0.25
_BURST = 3  # timed calls in a row, after one that brings the weights back into the caches
_LONG_MS = 200  # a call so long gains nothing from that one, and the machine drifts within it


class Timing(NamedTuple):
    """One subnet's measured times. The fields are also a profile's columns."""

    latency_ms: float  # the median
    spread_ms: float  # the interquartile range, with the drift left in
    encoder_ms: float | None = None
    decoder_ms: float | None = None
    yardstick_ms: float | None = None  # the reference's time: how fast the machine was meanwhile


def rounded(ms: float, digits: int = 3) -> str:
    """Formats a time without the exponent that a model which takes seconds would get."""
    return np.format_float_positional(ms, digits, fractional=False, trim="-")


def noise_warnings(whose: str, noise: float) -> list[str]:
    """Warns if `noise`, a share of the latency, is too large."""
    warning = f"{whose} latency varied by {noise:.0%}, so it says little; time on a quiet machine"
    return [warning] if noise > _MOST_NOISE else []


@torch.no_grad()
@without_collecting()  # the garbage of building the models would be charged to one of them
def time_workloads(
    workloads: Sequence[Workload], reference: Workload, repeats: int, on_gpu: bool
) -> list[Timing]:
    """Times each workload. Its calls are scaled by the `reference`'s time around them, so that all
    are measured at the machine's median speed."""
    warm_ups = [*dict.fromkeys([reference, *workloads])] * min(WARM_UPS, -(-repeats // _BURST))
    quickest = min(sum(_milliseconds(workload, on_gpu)) for workload in (reference, *warm_ups))

    if quickest < _LONG_MS or on_gpu:
        references, samples = _in_bursts(workloads, reference, repeats, on_gpu)
    else:
        references, samples = _interleaved(workloads, reference, repeats)
    usual = float(np.median(references))
    return [_timing([x for x in samples if x.number == n], usual) for n in range(len(workloads))]


class _Sample(NamedTuple):
    """The times of one workload's consecutive calls."""

    number: int  # of the workload
    times: np.ndarray  # [calls, parts]
    reference_ms: float  # meanwhile


def _timing(samples: Sequence[_Sample], reference_ms: float) -> Timing:
    """Sums up a workload's samples, at the speed at which the reference takes `reference_ms`."""
    raw = np.concatenate([sample.times for sample in samples])
    scaled = np.concatenate([x.times * (reference_ms / x.reference_ms) for x in samples])
    parts = np.median(scaled, 0).tolist() if scaled.shape[1] == 2 else []
    values = (round(float(ms), 4) for ms in (np.median(scaled.sum(1)), iqr(raw.sum(1)), *parts))
    return Timing(*values)._replace(yardstick_ms=round(reference_ms, 4))


def _in_bursts(
    workloads: Sequence[Workload], reference: Workload, repeats: int, on_gpu: bool
) -> tuple[list[float], list[_Sample]]:
    """Times a few calls of each workload in shuffled order, each time after the reference."""

    def burst(workload: Workload, calls: int) -> np.ndarray:
        return np.array([_milliseconds(workload, on_gpu) for _ in range(1 + calls)][1:])

    rng, references, bursts = random.Random(0), [], []
    for done in bar("Timing them", range(0, repeats, _BURST)):
        for number in rng.sample(range(len(workloads)), len(workloads)):
            references.append(burst(reference, 1).sum())
            bursts.append((number, burst(workloads[number], min(_BURST, repeats - done))))
    smoothed = median_filter(references, _SMOOTHED_BURSTS, mode="reflect")
    return references, [_Sample(*timed, ms) for timed, ms in zip(bursts, smoothed, strict=True)]


def _interleaved(
    workloads: Sequence[Workload], reference: Workload, repeats: int
) -> tuple[list[float], list[_Sample]]:
    """Times a call of every workload side by side, switching among them whenever one yields."""
    rng, references, samples = random.Random(0), [], []
    for _ in bar("Timing them", range(repeats)):
        calls = {workload: workload() for workload in (reference, *workloads)}
        parts: dict[Workload, list[float]] = {workload: [] for workload in calls}
        while calls:
            for workload in rng.sample([*calls], len(calls)):
                start = time.perf_counter()
                if next(calls[workload], _ENDED) is _ENDED:
                    del calls[workload]
                else:
                    parts[workload].append(1e3 * (time.perf_counter() - start))
        references.append(sum(parts[reference]))
        for number, workload in enumerate(workloads):
            samples.append(_Sample(number, np.array([_in_two(parts[workload])]), references[-1]))
    return references, samples


def _in_two(parts: list[float]) -> list[float]:
    return [parts[0], sum(parts[1:])] if len(parts) > 1 else parts


def _milliseconds(workload: Workload, on_gpu: bool) -> list[float]:
    """Times one call: the whole, or its encoder and its decoder."""
    if not on_gpu:
        times = [time.perf_counter(), *(time.perf_counter() for _ in workload())]
        return _in_two([1e3 * (end - start) for start, end in pairwise(times)])
    events = [_recorded_event(), *(_recorded_event() for _ in workload())]
    events[-1].synchronize()
    return _in_two([start.elapsed_time(end) for start, end in pairwise(events)])


def _recorded_event() -> torch.cuda.Event:
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event
