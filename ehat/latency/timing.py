"""Times several workloads so that drift hits them alike."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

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
_SMOOTHED_TURNS = 9
_MOST_NOISE = 0.25
_BURST = 3  # timed calls in a row, after one that brings the weights back into the caches
_LONG_MS = 200  # a call so long gains nothing from that one, and the machine drifts within it


class Timing(NamedTuple):
    latency_ms: float  # the median
    spread_ms: float  # the interquartile range, with the drift left in
    encoder_ms: float | None = None
    decoder_ms: float | None = None
    yardstick_ms: float | None = None  # says how fast the machine was meanwhile


def rounded(ms: float, digits: int = 3) -> str:
    """Without an exponent, which a model that takes seconds would get."""
    return np.format_float_positional(ms, digits, fractional=False, trim="-")


def noise_warnings(whose: str, noise: float) -> list[str]:
    """`noise` is a share of the latency."""
    said = f"{whose} latency varied by {noise:.0%}, so it says little; time on a quiet machine"
    return [said] if noise > _MOST_NOISE else []


@torch.no_grad()
@without_collecting()  # the garbage of building the models would be charged to one of them
def time_workloads(
    workloads: Sequence[Workload], reference: Workload, repeats: int, on_gpu: bool
) -> list[Timing]:
    """Calls are scaled by the `reference`'s time around them, so that all workloads are measured at
    the machine's median speed."""
    warm_ups = [*dict.fromkeys([reference, *workloads])] * min(WARM_UPS, -(-repeats // _BURST))
    quickest = min(sum(_milliseconds(own, on_gpu)) for own in (reference, *warm_ups))

    if quickest < _LONG_MS or on_gpu:
        paces, turns = _in_bursts(workloads, reference, repeats, on_gpu)
    else:
        paces, turns = _in_step(workloads, reference, repeats)
    usual, timings = float(np.median(paces)), []
    for number in range(len(workloads)):
        own = [(times, usual / pace) for n, times, pace in turns if n == number]
        raw, level = np.concatenate([t for t, _ in own]), np.concatenate([t * s for t, s in own])
        parts = np.median(level, 0).tolist() if level.shape[1] == 2 else []
        values = (round(float(x), 4) for x in (np.median(level.sum(1)), iqr(raw.sum(1)), *parts))
        timings.append(Timing(*values)._replace(yardstick_ms=round(usual, 4)))
    return timings


class _Turn(NamedTuple):
    number: int  # of the workload
    times: np.ndarray  # [calls, parts]
    pace: float  # the yardstick's time meanwhile


def _in_bursts(
    workloads: Sequence[Workload], reference: Workload, repeats: int, on_gpu: bool
) -> tuple[list[float], list[_Turn]]:
    def burst(workload: Workload, calls: int) -> np.ndarray:
        return np.array([_milliseconds(workload, on_gpu) for _ in range(1 + calls)][1:])

    rng, paces, turns = random.Random(0), [], []
    for done in bar("Timing them", range(0, repeats, _BURST)):
        for number in rng.sample(range(len(workloads)), len(workloads)):
            paces.append(burst(reference, 1).sum())
            turns.append((number, burst(workloads[number], min(_BURST, repeats - done))))
    smoothed = median_filter(paces, _SMOOTHED_TURNS, mode="reflect")
    return paces, [_Turn(*turn, pace) for turn, pace in zip(turns, smoothed, strict=True)]


def _in_step(
    workloads: Sequence[Workload], reference: Workload, repeats: int
) -> tuple[list[float], list[_Turn]]:
    """All calls go on side by side, and take turns whenever they yield."""
    rng, paces, turns = random.Random(0), [], list[_Turn]()
    for _ in bar("Timing them", range(repeats)):
        calls = {own: own() for own in (reference, *workloads)}
        parts: dict[Workload, list[float]] = {own: [] for own in calls}
        while calls:
            for own in rng.sample([*calls], len(calls)):
                start = time.perf_counter()
                if next(calls[own], calls) is calls:
                    del calls[own]
                else:
                    parts[own].append(1e3 * (time.perf_counter() - start))
        paces.append(pace := sum(parts[reference]))
        turns += (_Turn(n, np.array([_in_two(parts[x])]), pace) for n, x in enumerate(workloads))
    return paces, turns


def _in_two(parts: list[float]) -> list[float]:
    return [parts[0], sum(parts[1:])] if len(parts) > 1 else parts


def _milliseconds(workload: Workload, on_gpu: bool) -> list[float]:
    """Of the whole, or of its encoder and its decoder."""

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    marks = [now(), *(now() for _ in workload())]
    if not on_gpu:
        return _in_two([1e3 * (end - start) for start, end in pairwise(marks)])
    marks[-1].synchronize()
    return _in_two([start.elapsed_time(end) for start, end in pairwise(marks)])
