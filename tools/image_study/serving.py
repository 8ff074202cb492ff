"""An image model in plain transformers, alike for the source and every result."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.image_utils import load_image

from ehat.iteration import batched


class Served(NamedTuple):
    model: transformers.PreTrainedModel
    processor: transformers.BaseImageProcessor

    @classmethod
    def load(cls, name: str) -> "Served":
        (kind,) = transformers.AutoConfig.from_pretrained(name).architectures
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        return cls(model, transformers.AutoImageProcessor.from_pretrained(name))

    def pixels(self, files: Sequence[Path]) -> Tensor:
        images = [load_image(str(file)) for file in files]
        return self.processor(images, return_tensors="pt")["pixel_values"]

    @torch.no_grad()
    def answers(self, files: Sequence[Path]) -> Tensor:
        """The logits, or else the vectors."""
        outputs = (self.model(self.pixels(some)) for some in batched(files, 8))
        return torch.cat([out.get("logits", out.get("pooler_output")) for out in outputs])


@torch.no_grad()
def speedup_of(result: Served, source: Served, seconds: float) -> float:
    """For one image, timed in turn."""
    blank, rounds, end = np.zeros((300, 300, 3), "u1"), [], time.perf_counter() + seconds
    sides = [(x.model, x.processor(blank, return_tensors="pt")) for x in (source, result)]

    def call(model: torch.nn.Module, inputs: dict) -> float:
        start = time.perf_counter()
        model(**inputs)
        return time.perf_counter() - start

    while time.perf_counter() < end or len(rounds) < 6:
        rounds.append(call(*sides[0]) / call(*sides[1]))
    return float(np.median(rounds[1:]))
