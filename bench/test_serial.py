"""How much of a training step one thread spends outside the C++ kernels."""

import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import transformers

import ehat
import ehat_kernels as ek
from ehat_kernels.backends.cpu import native
from tests.support.plans import op_by_op

from .machine import DEVICE, DTYPES, ON_GPU, seconds
from .test_generators import GPT_BATCH
from .test_llama import BATCH, SMALL, SMOLLM2, llama_items
from .workload import EhatLoop, OwnLoop, stream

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


def language_model(name, dtype, rehearsal):
    """GPT-2 or SmolLM2, which norm before each sublayer, on their benchmarks' batches."""
    if name == "Llama":
        config = transformers.LlamaConfig(
            **SMALL if rehearsal else SMOLLM2, tie_word_embeddings=True
        )
        model = ehat.SupernetForCausalLM(config)
        items = llama_items(model, (2, 8) if rehearsal else BATCH)[1:4]
    else:
        sizes = {"n_embd": 48, "n_layer": 2, "vocab_size": 99} if rehearsal else {}
        model = ehat.SupernetForCausalLM(transformers.GPT2Config(**sizes))
        ids = torch.randint(99, (2, 8) if rehearsal else GPT_BATCH)
        subnets = model.load_space("default" if rehearsal else "ehat").sample_distinct(3, seed=0)
        items = [(subnet, {"input_ids": ids, "labels": ids}) for subnet in subnets]
    loop = OwnLoop(model, ek.SlicedAdamW(model.parameters(), 2e-5), dtype)
    loop.loss = ek.use_backend("cpu")(lambda subnet, batch: model(**batch, subnet=subnet).loss)
    return loop, items


@pytest.mark.skipif(ON_GPU, reason="a GPU's host time is in test_host.py")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "Llama"])
def test_outside_the_kernels(report, benchmark, setting, name, precision, rehearsal):
    """The baseline is eHAT without launch plans. torch's own operators count as outside."""
    (config, space), dtype = setting, DTYPES[precision]
    if name == "BERT":
        loop, items = EhatLoop(config, DEVICE, dtype, "cpu"), stream(space, STEPS)
    else:
        loop, items = language_model(name, dtype, rehearsal)
    items = items[:1] if rehearsal else items
    loop.step(loop.model.full_subnet, items[0][1])
    sides = {"baseline": lambda *item: op_by_op(lambda: loop.step(*item)), "ehat": loop.step}
    whole, outside = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)

    def run():
        for item in items:
            for side, step in sides.items():
                with native_calls() as inside:
                    whole[side] += (taken := seconds(step, *item))
                outside[side] += taken - sum(inside)

    benchmark.pedantic(run)
    report("ms", {side: 1e3 * total / len(items) for side, total in outside.items()})
    report("% of the step", {side: 100 * outside[side] / whole[side] for side in sides})
