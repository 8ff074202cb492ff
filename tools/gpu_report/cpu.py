"""BERT-base's step on the machine's processor, which usually has more cores than a developer's."""

import os
from functools import cache, partial

import torch
import transformers

import ehat
from bench.workload import BaselineLoop, EhatLoop, stream

from .measuring import seconds
from .steps import TINY
from .worker import ON_GPU

CPU = torch.device("cpu")


def cases(once):
    counts = sorted({1, min(4, torch.get_num_threads()), torch.get_num_threads()}, reverse=True)
    return {
        f"CPU step, fp32, {count} of {os.cpu_count()} threads": partial(compare_times, count)
        for count in counts
    }


@cache
def warm_loops():
    config = transformers.BertConfig(**{} if ON_GPU else TINY | {"intermediate_size": 32})
    space = ehat.SearchSpace.load("ehat") if ON_GPU else ehat.SearchSpace([24], [2], [32], [2])
    items = stream(space, 2, config.vocab_size)
    loops = {"plain": BaselineLoop(config, CPU, torch.float32)}
    loops["auto"] = EhatLoop(config, CPU, torch.float32)
    for loop in loops.values():
        loop.step(space.largest, items[0][1])
    return loops, items


def compare_times(threads):
    loops, items = warm_loops()
    torch.set_num_threads(threads)
    totals = dict.fromkeys(loops, 0.0)
    for item in items:
        for name, loop in loops.items():
            totals[name] += seconds(partial(loop.step, *item))
    return {"sides": {name: {"ms": 1e3 * total / len(items)} for name, total in totals.items()}}
