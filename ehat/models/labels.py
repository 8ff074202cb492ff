"""Padding, checks and masks for the heads' inputs and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..types import Batch, Example

IGNORED_LABEL = -100


def _column(examples: Sequence[Example], key: str) -> list[Any]:
    for example in examples:
        if key not in example:
            raise InputError(f"an example lacks the key {key!r}; it has {list(example)}")
    return [example[key] for example in examples]


def numbers(examples: Sequence[Example], key: str) -> Tensor:
    """The examples' values of a key as float64, which holds any label exactly."""
    column = _column(examples, key)
    try:
        values = torch.from_numpy(np.array([np.asarray(value) for value in column], np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be numbers: {error}") from None
    return values.squeeze(1) if values.dim() > 1 else values


def lengths_of(examples: Sequence[Example], key: str, limit: int) -> np.ndarray:
    lengths = np.array([len(ids) for ids in _column(examples, key)])
    if not 1 <= lengths.min() <= lengths.max() <= limit:
        wrong = lengths.max() if lengths.min() else 0
        raise InputError(f"an example is {wrong} tokens long, but 1 to {limit} fit the model")
    return lengths


def padded(
    examples: Sequence[Example], key: str, lengths: np.ndarray, padding: int, default: int = 0
) -> Tensor:
    rows = np.full((len(examples), lengths.max()), padding, np.int64)
    for row, example, length in zip(rows, examples, lengths, strict=True):
        if key in example and len(example[key]) != length:
            raise InputError(f"an example has {length} input_ids, but {len(example[key])} {key}")
        row[:length] = example.get(key, default)
    return torch.from_numpy(rows)


def token_labels(examples: Sequence[Example], key: str, max_length: int, classes: int) -> Batch:
    """The padded labels, of which an example has one for each entry of its `key`."""
    lengths = lengths_of(examples, key, max_length)
    labels = padded(examples, "labels", lengths, IGNORED_LABEL, default=IGNORED_LABEL)
    check_range("label", labels[labels != IGNORED_LABEL], classes)
    return {"labels": labels}


def check_range(what: str, values: Tensor, limit: int) -> None:
    wrong = values[(values < 0) | (values >= limit)]
    if len(wrong):
        raise InputError(f"the {what} {wrong[0]:.0f} is outside the model's 0 to {limit - 1}")


def as_classes(labels: Tensor, classes: int) -> Tensor:
    if len(fractions := labels[labels != labels.round()]):
        raise InputError(f"the label {fractions[0]} is not a class number")
    check_range("label", labels, classes)
    return labels.long()


def as_values(labels: Tensor) -> Tensor:
    values = labels.float()
    if len(wrong := labels[~values.isfinite()]):
        raise InputError(f"the label {wrong[0]} is not a finite 32-bit number")
    return values


def at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
