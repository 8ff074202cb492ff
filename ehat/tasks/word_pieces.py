"""Cuts texts into overlapping windows, and finds each word's first piece."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..models.labels import IGNORED_LABEL
from ..types import Example, Tokenizer

Spans = np.ndarray  # of each word, its first character and the one after its last


class Pieces(NamedTuple):
    """A text's windows. Their `labels` number the words, each of which is labelled only once."""

    spans: Spans
    windows: list[Example]

    @property
    def seen(self) -> np.ndarray:
        """The words that have a piece. The others, such as a control character, get no tag."""
        numbers = np.concatenate([window["labels"] for window in self.windows] or [[]]).astype(int)
        return numbers[numbers != IGNORED_LABEL]


def pieces_of(
    texts: Sequence[tuple[str, Spans | None]], tokenizer: Tokenizer, length: int, overlap: int
) -> list[Pieces]:
    """A text that comes without its words' spans has the tokenizer's words."""
    encoded = tokenizer([text for text, _ in texts], return_offsets_mapping=True, verbose=False)
    room, found = length - tokenizer.num_special_tokens_to_add(), []
    if room < 2:
        raise InputError(f"max_seq_length is {length}, too short for tagging")
    overlap = min(overlap, room // 2)
    for row, (text, given) in enumerate(texts):
        ids, owners = np.array(encoded["input_ids"][row], int), encoded.word_ids(row)
        inner = np.flatnonzero([owner is not None for owner in owners])
        offsets = np.array(encoded["offset_mapping"][row], int).reshape(-1, 2)[inner]
        spans = _words(text, [owners[i] for i in inner], offsets) if given is None else given
        words = np.full(len(ids), IGNORED_LABEL)
        firsts = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
        starts = np.append(offsets[:, 0], len(text) + 1)[firsts]
        has_piece = (starts < spans[:, 1]) & (spans[:, 0] < spans[:, 1])
        words[inner[firsts[has_piece]]] = np.flatnonzero(has_piece)
        found.append(Pieces(spans, list(_windows(ids, words, inner, room, overlap))))
    return found


def joined(words: Sequence[str]) -> tuple[str, Spans]:
    lengths = np.array([len(word) for word in words], int)
    ends = (lengths + 1).cumsum() - 1
    return " ".join(words), np.stack([ends - lengths, ends], 1)


def _words(text: str, owners: Sequence[int | None], offsets: np.ndarray) -> Spans:
    """As the tokenizer parts them, without the spaces that some pieces hold."""
    bounds: dict[int | None, tuple[int, int]] = {}
    for owner, (start, end) in zip(owners, offsets.tolist(), strict=True):
        bounds[owner] = bounds.get(owner, (start, end))[0], end
    kept = ((end - len(text[start:end].lstrip()), end) for start, end in bounds.values())
    return np.array([span for span in kept if span[0] < span[1]], int).reshape(-1, 2)


def _windows(
    ids: np.ndarray, words: np.ndarray, inner: np.ndarray, room: int, overlap: int
) -> Iterator[Example]:
    """Of the pieces that two windows share, each labels the half that is nearer its middle."""
    if not len(inner):
        return
    before, after = np.arange(inner[0]), np.arange(inner[-1] + 1, len(ids))
    starts = range(0, max(len(inner) - overlap, 1), room - overlap)
    edges = [0, *(start + overlap // 2 for start in starts[1:]), len(inner)]
    for start, (first, end) in zip(starts, pairwise(edges), strict=True):
        kept = np.concatenate([before, inner[start : start + room], after])
        is_own = (kept >= inner[first]) & (kept <= inner[end - 1])
        yield {
            "input_ids": ids[kept].tolist(),
            "labels": np.where(is_own, words[kept], IGNORED_LABEL),
        }
