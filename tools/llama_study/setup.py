"""What both sides of the study share: the texts, the shapes to choose from, and the schedule."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

import ehat

MODEL, LENGTH, SHARES = "HuggingFaceTB/SmolLM2-135M", 512, (0.85, 0.7, 0.5)
CALIBRATION, HELD_OUT = 64, 4  # blocks of valid.txt
LEARNING_RATE, WARMUP = 3e-4, 0.1
_VOCAB_SIZE, _HEAD = 49152, 64


class Shape(NamedTuple):
    hidden: int
    groups: int
    per_group: int
    depth: int
    ffn: int = 0

    def parameters(self) -> int:
        """All of them, with a tied head."""
        layer = 2 * _HEAD * self.groups * (self.per_group + 1) + 3 * self.ffn + 2
        return self.hidden * (self.depth * layer + _VOCAB_SIZE + 1)


FULL = Shape(576, 3, 3, 30, 1536)
_OUTLINES = [Shape(576, *heads, depth) for heads in ((3, 3), (3, 2)) for depth in (30, 26)]
_OUTLINES += [Shape(576, 2, 3, 30), Shape(512, 3, 3, 30), Shape(576, 3, 3, 22)]


def candidates(share: float) -> list[Shape]:
    """Each has the widest FFN that the token embedding and this share of the layers pay for."""
    table = FULL.hidden * _VOCAB_SIZE
    budget, shapes = table + share * (FULL.parameters() - table), []
    for outline in _OUTLINES:
        wider = (outline._replace(ffn=size) for size in range(FULL.ffn, 0, -32))
        shapes.append(next(shape for shape in wider if shape.parameters() <= budget))
    return shapes


class Texts(NamedTuple):
    train: list[Tensor]  # in a seeded order, of which the first calibrate
    held_out: list[Tensor]  # for every choice that either side makes
    tests: dict[str, list[Tensor]]


def read_texts(data: Path, test_blocks: int) -> Texts:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def blocks(file: str, count: int | None = None) -> list[Tensor]:
        whole = ehat.TextBlocks(data / file, tokenizer, LENGTH)
        total = len(whole) - 1  # the last one is short
        count = min(count or total, total)
        return [torch.tensor([whole[i * total // count]["input_ids"]]) for i in range(count)]

    valid = blocks("wikitext-2/valid.txt")
    order = torch.randperm(len(valid), generator=torch.Generator().manual_seed(0))
    valid = [valid[i] for i in order]
    tests = {
        "WikiText-2": blocks("wikitext-2/test.txt", test_blocks),
        "Multi30k": blocks("multi30k/test_2016_flickr.en", test_blocks // 2),
    }
    return Texts(valid[HELD_OUT:], valid[:HELD_OUT], tests)


@torch.no_grad()
def perplexity(model: Callable[..., dict[str, Tensor]], blocks: Sequence[Tensor]) -> float:
    return math.exp(sum(float(model(ids, labels=ids)["loss"]) for ids in blocks) / len(blocks))


def scores(model: Callable[..., dict[str, Tensor]], texts: Texts) -> dict[str, float]:
    return {name: perplexity(model, blocks) for name, blocks in texts.tests.items()}


def seconds_per_step(step: Callable[[], object]) -> float:
    """The best of three. Each side plans its updates from this, so that a busy machine makes the
    study longer, and changes no result."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times[1:])
