"""What a training step of BERT-base allocates."""

import statistics

import torch

from .machine import DEVICE, ON_GPU
from .workload import BaselineLoop, EhatLoop, stream


def bytes_after_and_at_peak(function):
    """What `function` has allocated and not freed when it returns, and at its highest."""
    if ON_GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = function()
        return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    del result
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    held = torch.tensor(changes).cumsum(0)
    return int(held[-1]), int(held.max())


def test_memory(benchmark, report, setting, dtype):
    """Activations are what forward keeps for backward. The peak also has the gradients."""
    config, space = setting
    items, kept, peak = stream(space, 4), {}, {}

    def measure(name, loop):
        def forward_and_backward(item):
            loop.forward(*item).backward()
            loop.model.zero_grad()

        if ON_GPU:
            forward_and_backward(items[0])  # allocates the libraries' workspaces
        kept[name] = statistics.mean(
            bytes_after_and_at_peak(lambda item=item: loop.forward(*item))[0] for item in items
        )
        peak[name] = statistics.mean(
            bytes_after_and_at_peak(lambda item=item: forward_and_backward(item))[1]
            for item in items
        )

    measure("baseline", BaselineLoop(config, DEVICE, dtype))
    measure("torch", EhatLoop(config, DEVICE, dtype, "torch"))
    benchmark.pedantic(measure, ("ehat", EhatLoop(config, DEVICE, dtype)))
    for case, values in ("activations", kept), ("peak", peak):
        report("MiB", {name: value / 2**20 for name, value in values.items()}, case)
