"""The whole training step of BERT-base, over a seeded stream of subnets of the space `ehat`."""

import statistics
from functools import partial

import pytest
import torch

import ehat

from .baseline import compiled_layer
from .machine import DEVICE, ON_GPU, seconds
from .workload import BaselineLoop, EhatLoop, choose_sdpa, replayed_step, stream, useful_flops

ROUNDS = 7 if ON_GPU else 16
STEPS = 16 if ON_GPU else 1  # per round, so that a GPU's queue fills


def side(step, items):
    """A GPU runs the same steps each round, having met all their shapes in the warm-up. A CPU runs
    new ones, after a warm-up that allocates the optimizer's state for every layer."""

    def run(round_number):
        for item in items if ON_GPU else items[round_number : round_number + 1]:
            step(*item)

    return run


def compare_steps(compare_times, setting, dtype, sides, rounds=ROUNDS, length=None):
    config, space = setting
    items = stream(space, STEPS if ON_GPU else rounds, length=length)
    flops = statistics.mean(useful_flops(*item) for item in items)
    if not ON_GPU:
        items.insert(0, (space.largest, items[0][1]))
    baseline = BaselineLoop(config, DEVICE, dtype)
    if ON_GPU:
        choose_sdpa(baseline, partial(seconds, side(baseline.step, items), 0))
    sides = {name: side(step, items) for name, step in {"baseline": baseline.step, **sides}.items()}
    compare_times(sides, rounds, dtype, flops, statistics.mean, STEPS)


def test_step_with_graphs(compare_times, setting, dtype, rehearsal):
    if not ON_GPU and not rehearsal:
        pytest.skip("needs a GPU")
    config, space = setting
    model = ehat.SupernetForSequenceClassification(config)
    step = replayed_step(model, space, dtype)
    compare_steps(
        compare_times, setting, dtype, {"ehat": lambda subnet, batch: step(batch, subnet)}
    )


def test_step(compare_times, setting, dtype):
    loops = {"torch": EhatLoop(setting[0], DEVICE, dtype, "torch")}
    loops["ehat"] = EhatLoop(setting[0], DEVICE, dtype)
    compare_steps(compare_times, setting, dtype, {name: loop.step for name, loop in loops.items()})


def test_step_without_padding(compare_times, setting, dtype):
    """Every sequence is 128 long, so that packing gains nothing."""
    ours = EhatLoop(setting[0], DEVICE, dtype)
    compare_steps(compare_times, setting, dtype, {"ehat": ours.step}, ROUNDS // 2, length=128)


def test_step_against_compile(compare_times, setting, dtype, pytestconfig):
    """The baseline has compiled for every timed step. It fails rather than run one eagerly."""
    if not pytestconfig.getoption("compile"):
        pytest.skip("compiles for minutes; pass --compile")
    (config, space), rounds = setting, ROUNDS // 2
    items = stream(space, STEPS if ON_GPU else rounds)
    plain = BaselineLoop(config, DEVICE, dtype, compiled_layer())
    with torch._dynamo.config.patch(recompile_limit=64):
        for item in [(space.largest, items[0][1]), *items]:
            plain.step(*item)
    flops = statistics.mean(useful_flops(*item) for item in items)
    items = items if ON_GPU else [(space.largest, items[0][1]), *items]
    steps = {"baseline": plain.step, "ehat": EhatLoop(config, DEVICE, dtype).step}
    with torch.compiler.set_stance("fail_on_recompile"):
        sides = {name: side(step, items) for name, step in steps.items()}
        compare_times(sides, rounds, dtype, flops, statistics.mean, STEPS)
