"""Cuts texts into overlapping windows, and finds each word's first piece."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..models.checkpoints.tokenizer_files import tokens_around
from ..models.labels import IGNORED_LABEL
from ..types import Example, Tokenizer
from .tokenising import text_parts, tokens_of_parts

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
    """Each text's windows. One that comes without its words' spans has the tokenizer's words."""
    (opening, closing), pieces = tokens_around(tokenizer), []
    margins = len(opening), len(closing)
    if (room := length - sum(margins)) < 2:
        raise InputError(f"max_seq_length is {length}, too short for tagging")
    for text, word_spans in texts:
        ids, offsets, begins = tokens_of_parts([*text_parts(text)], tokenizer)
        spans = _words(text, begins, offsets) if word_spans is None else word_spans
        words = np.full(len(ids), IGNORED_LABEL, np.int32)
        firsts = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
        starts = np.append(offsets[:, 0], len(text) + 1)[firsts]
        has_piece = (starts < spans[:, 1]) & (spans[:, 0] < spans[:, 1])
        words[firsts[has_piece]] = np.flatnonzero(has_piece)
        windows: list[Example] = []
        for span, labels in _windows(words, room, min(overlap, room // 2)):
            padded = np.pad(labels, margins, constant_values=IGNORED_LABEL)
            tokens = [*opening, *ids[span].tolist(), *closing]
            windows.append({"input_ids": tokens, "labels": padded})
        pieces.append(Pieces(spans, windows))
    return pieces


def join_words(words: Sequence[str]) -> tuple[str, Spans]:
    lengths = np.array([len(word) for word in words], int)
    ends = (lengths + 1).cumsum() - 1
    return " ".join(words), np.stack([ends - lengths, ends], 1)


def _words(text: str, begins: np.ndarray, offsets: np.ndarray) -> Spans:
    """The words as the tokenizer parts them, without the spaces that some pieces hold."""
    spans = np.stack([offsets[begins, 0], offsets[np.roll(begins, -1), 1]], 1)
    for span in spans:
        span[0] = span[1] - len(text[span[0] : span[1]].lstrip())
    return spans[spans[:, 0] < spans[:, 1]]


def _windows(words: np.ndarray, room: int, overlap: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Each window's span and labels. It labels the half of an overlap that is nearer its middle."""
    if not len(words):
        return
    starts = range(0, max(len(words) - overlap, 1), room - overlap)
    edges = [0, *(start + overlap // 2 for start in starts[1:]), len(words)]
    for start, (first, end) in zip(starts, pairwise(edges), strict=True):
        window = slice(start, start + room)
        labels = np.full_like(words[window], IGNORED_LABEL)
        labels[first - start : end - start] = words[first:end]
        yield window, labels
