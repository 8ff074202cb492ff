"""How much of BERT-base's training step one thread spends outside the C++ kernels."""

import time
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest

from ehat_kernels import plans
from ehat_kernels.backends.cpu import native

from .machine import DEVICE, DTYPES, ON_GPU, seconds
from .workload import EhatLoop, stream

STEPS = 8


@contextmanager
def native_calls():
    """Gives a list that gathers their seconds."""
    spent = []

    def timed(function):
        def call(*arguments):
            start = time.perf_counter()
            function(*arguments)
            spent.append(time.perf_counter() - start)

        return call

    kernels = [(native.Kernels, name) for name in vars(native.Kernels) if name[0] != "_"]
    kernels += (native, "zero_outside"), (native.Run, "__call__"), (native.Backward, "__call__")
    with ExitStack() as stack:
        for owner, name in kernels:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


@pytest.mark.skipif(ON_GPU, reason="a GPU's host time is in test_host.py")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_outside_the_kernels(report, benchmark, setting, precision, rehearsal):
    """The baseline is eHAT without launch plans. torch's own operators count as outside."""
    config, space = setting
    loop, items = EhatLoop(config, DEVICE, DTYPES[precision], "cpu"), stream(space, STEPS)
    items = items[:1] if rehearsal else items
    loop.step(space.largest, items[0][1])
    sides = {"baseline": mock.patch.object(plans, "kernels_for", lambda *_: None)}
    sides["ehat"] = nullcontext()
    whole, outside = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)

    def run():
        for item in items:
            for name, context in sides.items():
                with context, native_calls() as inside:
                    whole[name] += (taken := seconds(loop.step, *item))
                outside[name] += taken - sum(inside)

    benchmark.pedantic(run)
    report("ms", {name: 1e3 * own / len(items) for name, own in outside.items()})
    report("% of the step", {name: 100 * outside[name] / whole[name] for name in sides})
