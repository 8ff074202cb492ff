"""Sentence pairs as token ids."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..types import Example


class Sentences(NamedTuple):
    """Sentences with their end tokens. `tokens` may map a file, whose ids are `shift` too high."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    shift: int = 0

    @classmethod
    def of(cls, batches: Iterable[Sequence[Sequence[int]]]) -> "Sentences":
        pieces, sizes = [np.empty(0, np.int32)], list[int]()
        for batch in batches:
            pieces.append(np.fromiter((token for ids in batch for token in ids), np.int32))
            sizes += map(len, batch)
        lengths = np.array(sizes, np.int64)
        return cls(np.concatenate(pieces), lengths.cumsum() - lengths, lengths)

    def sentence(self, number: int) -> np.ndarray:
        return self.tokens[self.starts[number] :][: self.lengths[number]].astype(int) - self.shift

    def only(self, kept: np.ndarray) -> "Sentences":
        return self._replace(starts=self.starts[kept], lengths=self.lengths[kept])


class Pairs:
    def __init__(self, sources: Sentences, targets: Sentences) -> None:
        self.sources, self.targets = sources, targets
        self.lengths = np.maximum(sources.lengths, targets.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return {"input_ids": self.sources.sentence(index), "labels": self.targets.sentence(index)}
