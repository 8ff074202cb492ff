"""Launches and Python time per step, which set the pace of a GPU. This needs no GPU.

The model has the depths of the space `ehat` but tiny widths, so that torch's operators cost little
beyond their dispatch. Triton selects each kernel as for an H100 and stops short of the driver call.
The library's operators that only a GPU has are replaced by the CPU kernels that the baseline runs.
Run as `python -m bench.host_cost`, without TRITON_INTERPRET. Prints JSON.
"""

import json
import os
import statistics
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import ehat
from ehat.training.graph_steps import GraphSteps
from ehat_kernels import backends
from ehat_kernels.backends import library
from tests.support.launches import Launches
from tests.support.offline import pretend_gpu

from .workload import BaselineLoop, EhatLoop, stream

CPU = torch.device("cpu")
SPACE = ehat.SearchSpace([8, 16], [1, 2], [8, 16], [6, 8, 10, 12])
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 8}


def replaying_step(config):
    """A replay is one call into the driver, counted here as one launch that takes no time."""
    replays = []

    def capture(work):
        work()
        return lambda: replays.append(work)

    recorder = SimpleNamespace(warm_up=lambda work: work(), capture=capture, is_crowded=bool)
    accelerator = SimpleNamespace(device=CPU, num_processes=1, mixed_precision="bf16")
    model = ehat.SupernetForSequenceClassification(config).train()
    steps = GraphSteps(accelerator, model, ehat.TrainingConfig(), SPACE, recorder)
    return lambda subnet, batch: steps.accumulate(batch, subnet, 1.0, 2e-5, True), replays


def pretend_library():
    """`auto` as on an H100. Each stand-in adds a Python call, which is charged to eHAT."""

    def widening(op):
        def call(*args, out, out_dtype=None):
            return op(*args, out=out) if out_dtype is None else torch.mm(*args[-2:])

        return call

    def flash(spec, packing, q, k, v, rate, scale):
        heads_first = (x.view(1, x.size(1), -1, x.size(2)) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first).view(q.shape)

    def mix(spec, q, k, v, mask, rate, causal, scale):
        return F.scaled_dot_product_attention(q, k, v, mask)

    del os.environ["EHAT_BACKEND"]
    backends._BEST_FIRST["cpu"] = ("triton",)
    library.abilities.abilities_of = lambda device: library.Abilities(True, True, True)
    library.attention._flash, library.attention.mix = flash, mix
    products = {"mm": widening(torch.mm), "addmm": widening(torch.addmm)}
    library.linear.torch = SimpleNamespace(**vars(torch) | products)


def shortened(batch):
    """Two sequences, of four tokens and of three."""
    batch = {key: (x[:2, :4] if x.dim() == 2 else x[:2]).clone() for key, x in batch.items()}
    batch["attention_mask"][1, -1] = 0
    return batch


def main():
    torch.set_num_threads(1)
    pretend_gpu(90, lambda *_: None)
    pretend_library()
    items = [(subnet, shortened(batch)) for subnet, batch in stream(SPACE, 40, vocab_size=8)]
    config = transformers.BertConfig(**SIZES)
    # On a GPU, attention is fused despite its dropout, and dropout is one operator.
    plain_config = transformers.BertConfig(**SIZES, attention_probs_dropout_prob=0.0)
    replayed, replays = replaying_step(config)
    sides = {
        "baseline": BaselineLoop(plain_config, CPU, torch.bfloat16).step,
        "ehat": EhatLoop(config, CPU, torch.bfloat16).step,
        "library": EhatLoop(config, CPU, torch.bfloat16, "library").step,
        "replayed": replayed,
    }
    times, launches = {name: [] for name in sides}, {}
    with mock.patch(
        "torch.nn.functional.dropout", lambda x, p: torch.native_dropout(x, p, True)[0]
    ):
        for item in items * 8:
            for name, step in sides.items():
                start = time.perf_counter()
                step(*item)
                times[name].append(time.perf_counter() - start)
        for name, step in sides.items():
            replays.clear()
            with Launches() as counted:
                for item in items:
                    step(*item)
            launches[name] = (counted.total + len(replays)) / len(items)
    milliseconds = {name: 1e3 * statistics.mean(t[len(items) :]) for name, t in times.items()}
    print(json.dumps({"launches": launches, "host ms": milliseconds}))


if __name__ == "__main__":
    main()
