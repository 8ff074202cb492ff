"""How the training step grows with its threads and its tokens. Four sides take turns."""

import statistics

import pytest
import torch

from .machine import DEVICE, ON_GPU
from .workload import BaselineLoop, EhatLoop, stream

ROUNDS = 4
pytestmark = pytest.mark.skipif(ON_GPU, reason="times single steps, which a GPU would queue")


def compare_variants(compare_times, setting, dtype, variants):
    """`variants` gives each suffix of the sides' names a thread count and a batch size."""
    (config, space), usual_threads = setting, torch.get_num_threads()
    loops = {
        "baseline": BaselineLoop(config, DEVICE, dtype),
        "ehat": EhatLoop(config, DEVICE, dtype),
    }

    def side(loop, threads, sequences):
        # The largest subnet allocates the optimizer's state for every layer.
        items = [(space.largest, stream(space, 1, sequences=2)[0][1])]
        items += stream(space, ROUNDS, sequences=sequences)

        def run(number):
            torch.set_num_threads(threads)
            loop.step(*items[number])
            torch.set_num_threads(usual_threads)

        return run

    sides = {
        name + suffix: side(loop, *variant)
        for suffix, variant in variants.items()
        for name, loop in loops.items()
    }
    compare_times(sides, ROUNDS, dtype, average=statistics.mean)


def test_threads(compare_times, setting, dtype):
    compare_variants(compare_times, setting, dtype, {", 1 thread": (1, 32), "": (2, 32)})


def test_ten_times_the_tokens(compare_times, setting, dtype):
    threads = torch.get_num_threads()
    compare_variants(compare_times, setting, dtype, {", a tenth": (threads, 8), "": (threads, 80)})
