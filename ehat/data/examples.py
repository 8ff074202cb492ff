"""Tokenised examples, stored without a Python object for each token."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from operator import length_hint
from typing import Protocol

import numpy as np

from ..types import Example

TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids")


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


class Examples:
    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._tokens: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._columns: dict[str, list[object]] = defaultdict(list)
        self._offsets = array("q", [0])
        for example in examples:
            self.append(example)

    def append(self, example: Example) -> None:
        self._offsets.append(self._offsets[-1] + len(example["input_ids"]))
        for key, value in example.items():
            if key not in TOKEN_KEYS:
                self._columns[key].append(value)
            elif key != "attention_mask":
                self._tokens[key].extend(value)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        span = slice(self._offsets[index], self._offsets[index + 1])
        tokens = {key: values[span] for key, values in self._tokens.items()}
        return tokens | {key: values[index] for key, values in self._columns.items()}

    @property
    def lengths(self) -> np.ndarray:
        """Each example's tokens. A pair of texts that are read apart counts as the longer."""
        lengths, partners = np.diff(self._offsets), self._columns.get("pair_input_ids")
        return np.maximum(lengths, [*map(length_hint, partners)]) if partners else lengths

    def column(self, key: str) -> np.ndarray:
        return np.array(self._columns[key])


def fetch(data: Dataset, indices: Iterable[int]) -> list[Example]:
    # Hugging Face data sets fetch many rows much faster than one row many times.
    many = getattr(data, "__getitems__", None)
    return list(many(list(indices))) if many else [data[index] for index in indices]
