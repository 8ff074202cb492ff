"""The whole training step of BERT-base, over a seeded stream of subnets of the space `ehat`."""

import statistics

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn.attention import SDPBackend

import ehat
from ehat.graphs import CudaRecorder
from ehat.training.graph_steps import GraphSteps

from .machine import DEVICE, DTYPES, ON_GPU, seconds
from .workload import BaselineLoop, EhatLoop, stream, useful_flops

ROUNDS = 7 if ON_GPU else 16
STEPS = 16 if ON_GPU else 1  # per round, so that a GPU's queue fills
FASTEST_SDPA = {}


def side(step, items):
    """A GPU runs the same steps each round, having met all their shapes in the warm-up. A CPU runs
    new ones, after a warm-up that allocates the optimizer's state for every layer."""

    def run(round_number):
        for item in items if ON_GPU else items[round_number : round_number + 1]:
            step(*item)

    return run


def race_steps(race, setting, dtype, sides):
    config, space = setting
    items = stream(space, STEPS if ON_GPU else ROUNDS)
    flops = statistics.mean(useful_flops(*item) for item in items)
    if not ON_GPU:
        items.insert(0, (space.largest, items[0][1]))
    baseline = BaselineLoop(config, DEVICE, dtype)
    if ON_GPU:
        choose_sdpa(baseline, side(baseline.step, items))
    sides = {name: side(step, items) for name, step in {"baseline": baseline.step, **sides}.items()}
    race(sides, ROUNDS, dtype, flops, statistics.mean, STEPS)


def choose_sdpa(baseline, run):
    """Gives the baseline whichever order of SDPA's back ends is fastest on these very steps."""
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    orders = [[*fused[first:], SDPBackend.MATH] for first in (0, 1, 3)]

    def time(order):
        baseline.sdpa_order = order
        return min(seconds(run, 0) for _ in range(2))

    if baseline.dtype not in FASTEST_SDPA:
        FASTEST_SDPA[baseline.dtype] = min(orders, key=time)
    baseline.sdpa_order = FASTEST_SDPA[baseline.dtype]


def test_step_with_graphs(race, setting, dtype, rehearsal):
    if not ON_GPU and not rehearsal:
        pytest.skip("needs a GPU")
    config, space = setting
    precision = {dtype: name for name, dtype in DTYPES.items()}[dtype].replace("fp32", "no")
    AcceleratorState._reset_state(True)
    steps = GraphSteps(
        Accelerator(mixed_precision=precision),
        ehat.SupernetForSequenceClassification(config).train(),
        ehat.TrainingConfig(weight_decay=0.01),
        space,
        CudaRecorder() if ON_GPU else lambda work: work() or work,
    )

    def step(subnet, batch):
        steps.accumulate(batch, subnet, 1.0, 2e-5, last=True)

    race_steps(race, setting, dtype, {"ehat": step})


def test_step(race, setting, dtype):
    loops = {"torch": EhatLoop(setting[0], DEVICE, dtype, "torch")}
    loops["ehat"] = EhatLoop(setting[0], DEVICE, dtype)
    race_steps(race, setting, dtype, {name: loop.step for name, loop in loops.items()})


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
