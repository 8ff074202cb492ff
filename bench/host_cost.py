"""Launches and Python time per step, which set the pace of a GPU. This needs no GPU.

The model has the depths of the space `ehat` but tiny widths, so that torch's operators cost little
beyond their dispatch. Triton selects each kernel as for an H100 and stops short of the driver call.
Run as `python -m bench.host_cost`, without TRITON_INTERPRET. Prints JSON.
"""

import json
import statistics
import time
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

import ehat
from ehat.training.graph_steps import GraphSteps
from tests.support.launches import Launches
from tests.support.offline import pretend_gpu

from .workload import BaselineLoop, EhatLoop, stream

CPU = torch.device("cpu")
SPACE = ehat.SearchSpace([8, 16], [1, 2], [8, 16], [6, 8, 10, 12])
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 8}


def replaying_step(config):
    """A replay is one call into the driver, counted here as one launch that takes no time."""
    replays = []

    def recorder(work):
        work()
        return lambda: replays.append(work)

    accelerator = SimpleNamespace(device=CPU, num_processes=1, mixed_precision="bf16")
    model = ehat.SupernetForSequenceClassification(config).train()
    steps = GraphSteps(accelerator, model, ehat.TrainingConfig(), SPACE, recorder)
    return lambda subnet, batch: steps.accumulate(batch, subnet, 1.0, 2e-5, True), replays


def main():
    torch.set_num_threads(1)
    pretend_gpu(90, lambda *_: None)
    items = [
        (
            subnet,
            {key: value[:2, :4] if value.dim() == 2 else value[:2] for key, value in batch.items()},
        )
        for subnet, batch in stream(SPACE, 40, vocab_size=8)
    ]
    config = transformers.BertConfig(**SIZES)
    # On a GPU, attention is fused despite its dropout, and dropout is one operator.
    plain_config = transformers.BertConfig(**SIZES, attention_probs_dropout_prob=0.0)
    replayed, replays = replaying_step(config)
    sides = {
        "baseline": BaselineLoop(plain_config, CPU, torch.bfloat16).step,
        "ehat": EhatLoop(config, CPU, torch.bfloat16, "triton").step,
        "replayed": replayed,
    }
    times, launches = {name: [] for name in sides}, {}
    with mock.patch(
        "torch.nn.functional.dropout", lambda x, p: torch.native_dropout(x, p, True)[0]
    ):
        for item in items * 4:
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
