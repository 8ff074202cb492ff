"""Rehearses `ehat tune` with tiny sizes and a timer that runs nothing.

`python -m tests.support.tuning SECONDS [FILE]` stands for the command's child process. It tunes one
row of the forward pass with both kinds of kernel, among which it plants faulty ones.
"""

import os
import sys
from unittest import mock

import torch

from ehat_kernels import backends
from ehat_kernels.backends.triton import tiles
from ehat_kernels.backends.triton.launch import Kernel
from ehat_kernels.tuning import attention, matmuls, thresholds, timing, worker
from ehat_kernels.tuning.__main__ import main
from ehat_kernels.tuning.matmuls import Shape

from .interpreter import speed_up_the_interpreter

CPU, ROW = torch.device("cpu"), "forward, small"
TINY_SHAPES = [Shape((16, 24, 24), (9, 12, 20)), Shape((8, 8, 8), (0, 4, 4))]
TINY_BATCHES = [attention.Batch([5, 0, 3], heads=2, is_causal=True)]

WITH_POINTERS = tiles.PORTABLE_CANDIDATES[ROW]
WITH_DESCRIPTORS = tiles.DESCRIPTOR_CANDIDATES[ROW + tiles.DESCRIBED]
# Each is a tile, and whether it has descriptors. The faulty ones are the fastest.
SLOW_DEFAULT, POINTER_WINNER = (tiles.DEFAULTS[ROW], False), (WITH_POINTERS[-1], False)
WRONG, CRASHING = (WITH_POINTERS[0], False), (WITH_POINTERS[1], False)
WRONG_GELU, OVERRUNNING, SLOW, DESCRIPTOR_WINNER = ((tile, True) for tile in WITH_DESCRIPTORS[:4])
MICROSECONDS = {
    **dict.fromkeys([WRONG, CRASHING, WRONG_GELU, OVERRUNNING], 1.0),
    DESCRIPTOR_WINNER: 8.0,
    POINTER_WINNER: 10.0,
    SLOW_DEFAULT: 40.0,
    SLOW: 100.0,
}
LIBRARY_US, OTHERS_US = 8.0, 20.0


def in_force():
    described = tiles.table(CPU).get(ROW + tiles.DESCRIBED)
    return described or tiles.table(CPU)[ROW], described is not None


def fake_replayed(work):
    return MICROSECONDS.get(in_force(), OTHERS_US) if work.__name__ == "run" else LIBRARY_US


def plant_faults():
    call = Kernel.__call__

    def faulty(kernel, programs, device, *args, **options):
        call(kernel, programs, device, *args, **options)
        if kernel.jitted.__name__ != "linear_forward_kernel":
            return
        out, candidate = args[3][0], in_force()
        if candidate == CRASHING:
            os.abort()
        if candidate == WRONG or (candidate == WRONG_GELU and options["ACTIVATION"] == "gelu"):
            out[0, 0] += 1
        if candidate == OVERRUNNING:
            out[-1, -1] = torch.nan

    Kernel.__call__ = faulty


def fake_eager(work):
    """The library wins the second call of each sweep."""
    work()
    fake_eager.calls += 1
    return [1.0, 2.0, 2.0, 1.0][(fake_eager.calls - 1) % 4]


def rehearse():
    speed_up_the_interpreter()
    fake_eager.calls = 0
    backends._BEST_FIRST["cpu"] = ("triton",)
    for patch in (
        mock.patch.multiple(worker, find_card=lambda: CPU, STAGES=("forward", "thresholds")),
        mock.patch.multiple(timing, replayed=fake_replayed, eager=fake_eager),
        mock.patch.multiple(matmuls, CHECKED=TINY_SHAPES[:1], TIMED={ROW: TINY_SHAPES[:1]}),
        mock.patch.multiple(
            thresholds, PRODUCTS=[(4, 8, 8), (8, 8, 8)], BATCHES=[(1, 2, 1, 8), (1, 4, 1, 8)]
        ),
    ):
        patch.start()
    plant_faults()


if __name__ == "__main__":
    rehearse()
    main(*sys.argv[1:])
