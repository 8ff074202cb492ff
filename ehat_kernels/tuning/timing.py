"""Times work on the card, in microseconds a call."""

import time
from collections.abc import Callable

import torch
from triton.testing import do_bench_cudagraph

_GRAPH_MS, _ROUNDS, _CALLS = 2, 3, 10


def replayed(work: Callable[[], object]) -> float:
    """The card's time alone."""
    torch.cuda.synchronize()  # the graph runs on a stream that does not wait for the inputs
    return 1e3 * float(do_bench_cudagraph(work, rep=_GRAPH_MS, return_mode="median"))


def eager(work: Callable[[], object]) -> float:
    """With Python's time, of which the card hides as much as it can."""
    work()
    times = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / _CALLS
