"""Pads examples into a batch, and checks them here, where raising does not stall a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError

Example = Mapping[str, Any]
Batch = dict[str, Tensor]


def collate(examples: Sequence[Example], config: Any) -> Batch:
    """Examples need `input_ids` and `labels`; `token_type_ids` and `attention_mask` may join."""

    def padded(key: str, default: int) -> Tensor:
        rows = [e[key] if key in e else [default] * len(e["input_ids"]) for e in examples]
        return pad_sequence([torch.as_tensor(row, dtype=torch.int64) for row in rows], True)

    for key in "input_ids", "labels":
        if lacking := next((example for example in examples if key not in example), None):
            raise InputError(f"an example lacks the key {key!r}; it has {list(lacking)}")
    is_regression = config.num_labels == 1
    labels = torch.tensor([float(example["labels"]) for example in examples])
    if not is_regression and (labels != labels.round()).any():
        raise InputError(f"the label {labels[labels != labels.round()][0]} is not a class number")
    batch = {
        "input_ids": padded("input_ids", 0),
        "attention_mask": padded("attention_mask", 1),
        "token_type_ids": padded("token_type_ids", 0),
        "labels": labels if is_regression else labels.long(),
    }
    _check_range("token id", batch["input_ids"], config.vocab_size)
    _check_range("token type", batch["token_type_ids"], config.type_vocab_size)
    if not is_regression:
        _check_range("label", batch["labels"], config.num_labels)
    return batch


def _check_range(what: str, values: Tensor, limit: int) -> None:
    wrong = values[(values < 0) | (values >= limit)]
    if len(wrong):
        raise InputError(f"the {what} {wrong[0]} is outside the model's 0 to {limit - 1}")
