"""Launches and Python time per step, which set the pace of a GPU. This needs no GPU.

The models have the depths of the spaces `ehat` and SmolLM2's `default` but tiny widths, so that
torch's operators cost little beyond their dispatch. Triton selects each kernel as for an H100 and
stops short of the driver call. The library's operators that only a GPU has are replaced by the CPU
kernels that the baseline runs. Run as `python -m bench.host_cost`, without TRITON_INTERPRET. Prints
JSON.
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
import ehat_kernels as ek
from ehat_kernels import backends
from ehat_kernels.backends import library
from ehat_kernels.plans.taped import WARM_UP_CALLS
from tests.support.launches import Launches
from tests.support.offline import pretend_gpu

from . import workload
from .baseline_llama import llama_loss
from .workload import BaselineLoop, EhatLoop, Loop, OwnLoop, stream

CPU, DTYPE, SUBNETS, ROUNDS = torch.device("cpu"), torch.bfloat16, 40, 7
SPACE = ehat.SearchSpace([8, 16], [1, 2], [8, 16], [6, 8, 10, 12])
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 8}
LLAMA = SIZES | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}
LLAMA |= {"num_hidden_layers": 30, "hidden_size": 72, "tie_word_embeddings": True}
LLAMA_SPACE = ehat.GroupedSpace([64, 72], [2, 3], [2, 3], [8, 16], [22, 26, 30], 8, [*range(30)])


def replaying_step(model, space, replays):
    """A replay is one call into the driver, counted here as one launch that takes no time."""

    def capture(work):
        work()
        return lambda: replays.append(work)

    recorder = SimpleNamespace(warm_up=lambda work: work(), capture=capture, is_crowded=bool)
    with mock.patch.object(workload, "recorder", lambda: recorder):
        step = workload.replayed_step(model, space, DTYPE)
    return lambda subnet, batch: step(batch, subnet)


def pretend_library():
    """`auto` as on an H100. Each stand-in adds a Python call, which is charged to eHAT."""

    def widening(op):
        def call(*args, out, out_dtype=None):
            return op(*args, out=out) if out_dtype is None else torch.mm(*args[-2:])

        return call

    def flash(spec, packing, q, k, v, rate, scale):
        heads_first = (x.view(1, x.size(1), -1, x.size(2)) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True).view(q.shape)

    def mix(can, spec, qkv, mask, rate, causal, scale):
        return F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True)

    del os.environ["EHAT_BACKEND"]
    backends._BEST_FIRST["cpu"] = ("triton",)
    library.abilities.abilities_of = lambda device: library.Abilities(True, True, True)
    library.attention._flash, library.attention.mix = flash, mix
    products = {"mm": widening(torch.mm), "addmm": widening(torch.addmm)}
    library.linear.torch = SimpleNamespace(**vars(torch) | products)


def shortened(batch, number):
    """Two sequences, of four tokens and of one to three, so that the rows differ between steps."""
    batch = {key: (x[:2, :4] if x.dim() == 2 else x[:2]).clone() for key, x in batch.items()}
    batch["attention_mask"][1, 1 + number % 3 :] = 0
    return batch


def bert(replays):
    drawn = enumerate(stream(SPACE, SUBNETS, vocab_size=8))
    items = [(subnet, shortened(batch, number)) for number, (subnet, batch) in drawn]
    config = transformers.BertConfig(**SIZES)
    # On a GPU, attention is fused despite its dropout.
    plain_config = transformers.BertConfig(**SIZES, attention_probs_dropout_prob=0.0)
    return items, {
        "baseline": BaselineLoop(plain_config, CPU, DTYPE).step,
        "ehat": EhatLoop(config, CPU, DTYPE).step,
        "library": EhatLoop(config, CPU, DTYPE, "library").step,
        "replayed": replaying_step(ehat.SupernetForSequenceClassification(config), SPACE, replays),
    }


def llama(replays):
    """On blocks of text, which have no padding."""
    config, ids = transformers.LlamaConfig(**LLAMA), torch.randint(8, (2, 4))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    items = [(subnet, batch) for subnet in LLAMA_SPACE.sample_distinct(SUBNETS // 4, seed=0)]

    stock = transformers.LlamaForCausalLM(config)
    baseline = Loop(stock, torch.optim.AdamW(stock.parameters(), 2e-5, fused=True), DTYPE)
    baseline.loss = lambda subnet, batch: llama_loss(stock, subnet, ids, ids)

    def eager(backend):
        model = ehat.SupernetForCausalLM(config)
        loop = OwnLoop(model, ek.SlicedAdamW(model.parameters(), 2e-5), DTYPE)
        loop.loss = ek.use_backend(backend)(
            lambda subnet, batch: model(**batch, subnet=subnet).loss
        )
        return loop.step

    return items, {
        "baseline": baseline.step,
        "ehat": eager("auto"),
        "library": eager("library"),
        "replayed": replaying_step(ehat.SupernetForCausalLM(config), LLAMA_SPACE, replays),
    }


def measure(make):
    """The sides take turns. The first rounds compile, capture and make tapes."""
    items, sides = make(replays := [])
    times, launches = {name: [] for name in sides}, {}
    for item in items * (WARM_UP_CALLS + ROUNDS):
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
    return launches, {
        name: 1e3 * statistics.mean(t[WARM_UP_CALLS * len(items) :]) for name, t in times.items()
    }


def main():
    torch.set_num_threads(1)
    pretend_gpu(90, lambda *_: None)
    pretend_library()
    rows = {}
    # On a GPU, dropout is one operator.
    with mock.patch.object(F, "dropout", lambda x, p: torch.native_dropout(x, p, True)[0]):
        for name, make in ("BERT", bert), ("Llama", llama):
            rows[f"{name}, launches"], rows[f"{name}, host ms"] = measure(make)
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
