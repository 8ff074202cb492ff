"""Variations of a small data set: new texts for a teacher to label, and new views of images."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import TOKEN_KEYS, Dataset
from ..types import Batch, Example

_SPLICED = 0.5  # of the texts
_REPLACED, _FOREIGN = 0.1, 0.08  # of their tokens
_LEAST_SIDE, _STRETCH = 0.75, 0.1  # of a crop, as shares of the image's side


@dataclass
class TextAugmentation:
    """Augments a text: it may get the end of another, and some tokens are replaced by those of
    other texts, or by any of the `vocabulary`."""

    examples: Dataset
    special_ids: Collection[int]
    seed: int
    vocabulary: Sequence[int] = ()

    def __call__(self, number: int) -> Example:
        example = self.examples[number % len(self.examples)]
        rng = random.Random(f"vary {self.seed} {number}")
        tokens = {key: [*example[key]] for key in TOKEN_KEYS if key in example}
        ids, special = tokens["input_ids"], self.special_ids
        if (ending := last_text(ids, special)) and rng.random() < _SPLICED:
            other = self._random_ids(rng)
            if other_ending := last_text(other, special):
                cut, added = rng.choice(ending), other[rng.choice(other_ending) : other_ending.stop]
                added = added[: max(len(ids), len(other)) - cut - len(ids) + ending.stop]
                for key, values in tokens.items():
                    fill = added if key == "input_ids" else [values[cut]] * len(added)
                    values[cut : ending.stop] = fill
        for place, token in enumerate(ids):
            if token not in special and rng.random() < _REPLACED:
                new = rng.choice(self._random_ids(rng))
                ids[place] = token if new in special else new
            elif token not in special and self.vocabulary and rng.random() < _FOREIGN:
                ids[place] = rng.choice(self.vocabulary)
        return tokens

    def _random_ids(self, rng: random.Random) -> list[int]:
        return [*self.examples[rng.randrange(len(self.examples))]["input_ids"]]


def last_text(ids: Sequence[int], special_ids: Collection[int]) -> range:
    """The places of the last run of ordinary tokens, which in a pair lies in the second text."""
    end = len(ids)
    while end and ids[end - 1] in special_ids:
        end -= 1
    return range(next((i for i in range(end, 0, -1) if ids[i - 1] in special_ids), 0), end)


@dataclass
class ImageViews:
    """Crops and mirrors images, and covers up to half of each with a strip of one from the batch
    before (CutMix; Yun et al., 2019). A student learns a few hundred images by heart within two
    passes, unless the teacher labels such views."""

    first_step: int  # before which the images are new anyway
    seed: int
    _earlier: Tensor | None = None

    def __call__(self, step: int, batch: Batch) -> Batch:
        if step < self.first_step:
            return batch
        rng = random.Random(f"view {self.seed} {step}")
        crops = torch.stack([_cropped(pixels, rng) for pixels in batch["pixel_values"]])
        views, others = crops.clone(), crops if self._earlier is None else self._earlier
        for view, other in zip(views, cycle(others)):
            side = view.size(dim := rng.choice([1, 2]))
            width = rng.randint(0, side // 2)
            strip = other.narrow(dim, rng.randint(0, side - width), width)
            view.narrow(dim, rng.choice([0, side - width]), width).copy_(strip)
        self._earlier = crops
        return batch | {"pixel_values": views}


def _cropped(pixels: Tensor, rng: random.Random) -> Tensor:
    crop, share = pixels[None], rng.uniform(_LEAST_SIDE, 1)
    for dim, side in enumerate(pixels.shape[1:], 2):
        kept = min(round(side * share * rng.uniform(1 - _STRETCH, 1 + _STRETCH)), side)
        crop = crop.narrow(dim, rng.randint(0, side - kept), kept)
    view = F.interpolate(crop, pixels.shape[1:], mode="bicubic")[0]
    return view.flip(2) if rng.random() < 0.5 else view
