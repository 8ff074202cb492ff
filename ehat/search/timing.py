"""Times several workloads so that drift hits them alike."""

import gc
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

Workload = Callable[[], Iterator[Any]]
"""One call of a model. It yields at its end, and if it decodes, after its encoder too."""

WARM_UPS = 5
_BURST = 3  # timed calls in a row, after one that brings the weights back into the caches


class Timing(NamedTuple):
    latency_ms: float  # the median
    spread_ms: float  # the interquartile range
    encoder_ms: float | None = None
    decoder_ms: float | None = None


@torch.no_grad()
def time_workloads(workloads: Sequence[Workload], repeats: int, on_gpu: bool) -> list[Timing]:
    order, rng = list(range(len(workloads))), random.Random(0)
    times: list[list[list[float]]] = [[] for _ in workloads]
    for workload in workloads:
        for _ in range(WARM_UPS):
            _milliseconds(workload, on_gpu)
    gc.collect()  # or the garbage of building the models would be charged to one of them
    for done in range(0, repeats, _BURST):
        rng.shuffle(order)
        for number in order:
            calls = range(1 + min(_BURST, repeats - done))
            times[number] += [_milliseconds(workloads[number], on_gpu) for _ in calls][1:]
    return [_summary(np.array(own)) for own in times]


def _milliseconds(workload: Workload, on_gpu: bool) -> list[float]:
    """Of each part."""

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    marks = [now(), *(now() for _ in workload())]
    if not on_gpu:
        return [1e3 * (end - start) for start, end in pairwise(marks)]
    marks[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(marks)]


def _summary(times: np.ndarray) -> Timing:
    low, median, high = np.percentile(times.sum(1), [25, 50, 75])
    parts = np.median(times, 0) if times.shape[1] == 2 else []
    return Timing(*(round(float(value), 4) for value in (median, high - low, *parts)))
