"""Times one side's steps, and counts their FLOPs."""

import gc
import statistics
import time
from collections import Counter

import torch

from ehat_kernels.plans.taped import WARM_UP_CALLS

from .worker import ON_GPU


def model_flops(model, items):
    """Of a mean step: three forward passes over the real tokens, with attention over all their
    pairs, as model FLOPs utilisation is usually counted."""
    total = sum(
        count * model.count_flops(subnet, length, output_layer=True)
        for subnet, batch in items
        for length, count in Counter(batch["attention_mask"].sum(1).tolist()).items()
    )
    return 3 * total / len(items)


def seconds(work):
    wait = torch.cuda.synchronize if ON_GPU else bool
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def attempt(make, items, once):
    """One side's failure leaves the others' results."""
    try:
        return measure(make, items, once)
    except Exception as error:
        seconds(bool)  # raises if the fault has poisoned this process
        return {"failed": f"{type(error).__name__}: {error}"[:200]}


def measure(make, items, once):
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved() if ON_GPU else 0
    step, losses = make(), []

    def one_round():
        losses[:] = [step(*item) for item in items]

    first = seconds(lambda: step(*items[0]))
    one_round()
    if once:
        return {}
    loss = float(torch.stack(losses).mean())
    for _ in range(WARM_UP_CALLS - 1 if ON_GPU else 0):  # which make an eager step's tapes
        one_round()
    rounds = [seconds(one_round) / len(items)]
    rounds += [seconds(one_round) / len(items) for _ in range(4 if rounds[0] < 0.1 else 1)]
    kernels = kernel_times(one_round)
    return {
        "ms": 1e3 * statistics.median(rounds),
        "kernel ms": sum(kernels.values()) / len(items),
        "GiB": (torch.cuda.max_memory_reserved() - before) / 2**30 if ON_GPU else 0,
        "first step s": first,
        "loss": loss,
        "kernels": {name: ms / len(items) for name, ms in kernels.most_common(15)},
    }


def kernel_times(work):
    """Milliseconds on the card, by kernel."""
    totals = Counter()
    if ON_GPU:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds(work)
        for event in profile.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                totals[event.name()[:80]] += event.duration_ns() / 1e6
    return totals
