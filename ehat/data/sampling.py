"""The order of the training data, as a function of the place alone. Only batching examples of
different lengths by tokens takes memory that grows with the data."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..iteration import batched
from .examples import Dataset, fetch
from .sentence_pairs import Pairs
from .text_blocks import TextBlocks


class Draw(NamedTuple):
    corpus: int
    visit: int  # how often the corpus has been read through before
    example: int


class Shuffle:
    """A permutation that stores nothing: a Feistel network, repeated until it lands in range."""

    def __init__(self, count: int, seed: str) -> None:
        self._count, self._half = count, max(-(-count.bit_length() // 2), 3)
        rng = random.Random(seed)
        self._keys = [rng.getrandbits(64) for _ in range(6)]

    def __getitem__(self, place: int) -> int:
        half, mask = self._half, (1 << self._half) - 1
        while True:
            left, right = place >> half, place & mask
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 % 2**64
                left, right = right, left ^ (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 >> 40 & mask
            if (place := left << half | right) < self._count:
                return place


_shuffle = lru_cache(maxsize=64)(Shuffle)


class Groups:
    """A corpus as groups of `size` examples. Only the last may be smaller."""

    def __init__(self, examples: int, size: int) -> None:
        self._examples, self._size, self.count = examples, size, -(-examples // size)

    def members(self, number: int, seed: str) -> Iterable[int]:
        order, start = _shuffle(self._examples, seed), number * self._size
        return (order[place] for place in range(start, min(start + self._size, self._examples)))


class TokenGroups:
    """A corpus as groups of like length that fit when padded. Ties fall anew at each visit."""

    def __init__(self, data: Dataset, max_tokens: int) -> None:
        self._lengths = _lengths(data)
        _check_fits(int(self._lengths.max()), max_tokens)
        self._bounds = [0]
        for place, length in enumerate(np.sort(self._lengths).tolist()):
            if (place + 1 - self._bounds[-1]) * length > max_tokens:
                self._bounds.append(place)
        self.count = len(self._bounds)
        self._bounds.append(len(data))
        self._by_length = lru_cache(maxsize=4)(self._sort)

    def members(self, number: int, seed: str) -> Iterable[int]:
        number = _shuffle(self.count, seed)[number]
        return self._by_length(seed)[self._bounds[number] : self._bounds[number + 1]].tolist()

    def _sort(self, seed: str) -> np.ndarray:
        ties = np.random.RandomState(list(seed.encode())).random_sample(len(self._lengths))
        return np.lexsort((ties, self._lengths))


def _lengths(data: Dataset) -> np.ndarray:
    """Each example's tokens. A translation counts as its longer side."""
    if isinstance(data, Pairs):
        return data.lengths
    if "input_ids" not in data[0]:
        raise InputError("max_tokens is for texts; give per_gpu_train_batch_size")
    examples = (e for indices in batched(range(len(data)), 1000) for e in fetch(data, indices))
    lengths = (max(len(e["input_ids"]), np.size(np.asarray(e.get("labels")))) for e in examples)
    return np.fromiter(lengths, np.int32)


def _check_fits(length: int, max_tokens: int) -> None:
    if length > max_tokens:
        raise InputError(f"max_tokens is {max_tokens}, but an example has {length} tokens")


def _grouped(data: Dataset, max_tokens: int) -> Groups | TokenGroups:
    if not max_tokens:
        return Groups(len(data), size=1)
    if isinstance(data, TextBlocks):
        _check_fits(data.length, max_tokens)
        return Groups(len(data), size=max_tokens // data.length)
    return TokenGroups(data, max_tokens)


class Mixture:
    """An order that mixes the corpora. An epoch has as many groups as they have together, shared
    by weight. A group is one example, or with `max_tokens` one batch. A corpus goes on where an
    epoch left it."""

    def __init__(
        self, corpora: Mapping[str, Dataset], weights: Sequence[float], max_tokens: int, seed: int
    ) -> None:
        if weights and len(weights) != len(corpora):
            raise InputError(
                f"there are {len(weights)} corpus_weights for the corpora {', '.join(corpora)}"
            )
        self._corpora, self._seed = [_grouped(d, max_tokens) for d in corpora.values()], seed
        self._groups = sum(corpus.count for corpus in self._corpora)
        self.epoch_sizes = [self._groups]
        edges = list(accumulate(weights or [corpus.count for corpus in self._corpora], initial=0))
        self._starts = [round(edge * self._groups / edges[-1]) for edge in edges]
        sizes = [end - start for start, end in pairwise(self._starts)]
        for name, weight, size in zip(corpora, weights, sizes, strict=False):
            if weight and not size:
                raise InputError(f"the weight of {name} is too small for an epoch of {sum(sizes)}")

    def group(self, epoch: int, place: int) -> list[Draw]:
        if len(self._corpora) > 1:
            place = _shuffle(self._groups, f"mixture {self._seed} {epoch}")[place]
        number = bisect_right(self._starts, place) - 1
        corpus, (start, end) = self._corpora[number], self._starts[number : number + 2]
        visit, group = divmod(epoch * (end - start) + place - start, corpus.count)
        members = corpus.members(group, f"order {self._seed} {number} {visit}")
        return [Draw(number, visit, example) for example in members]


class RoundRobin:
    """An order in which each epoch is one corpus. `epoch_sizes` repeats."""

    def __init__(self, corpora: Mapping[str, Dataset], max_tokens: int, seed: int) -> None:
        self._corpora, self._seed = [_grouped(d, max_tokens) for d in corpora.values()], seed
        self.epoch_sizes = [corpus.count for corpus in self._corpora]

    def group(self, epoch: int, place: int) -> list[Draw]:
        visit, number = divmod(epoch, len(self._corpora))
        members = self._corpora[number].members(place, f"order {self._seed} {number} {visit}")
        return [Draw(number, visit, example) for example in members]
