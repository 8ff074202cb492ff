"""What a model reads. Training, scoring, timing and export know its inputs only through this."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..types import Batch, Example
from .labels import check_range, lengths_of, padded

# Each input with an entry for every token, and the ids whose shape it must have.
_PER_TOKEN = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), "input_ids")
_PER_TOKEN |= dict.fromkeys(("pair_input_ids", "pair_attention_mask"), "pair_input_ids")
_FIRST_ORDINARY_ID = 4  # the usual vocabularies begin with their special tokens


def as_lists(example: Example, keys: Sequence[str]) -> list[object]:
    return [np.asarray(example.get(key)).tolist() for key in keys]


class InputFormat:
    """One kind of input, such as text. An example is one row of a batch, without padding."""

    is_bulky = False  # so that batches are made ahead of their use, and none is kept

    def collate(self, examples: Sequence[Example]) -> Batch:
        """The examples' inputs, checked and padded, without their labels."""
        raise NotImplementedError

    def random_batch(self, count: int, length: int) -> Batch:
        """The inputs that an export takes, for timing and checking it."""
        raise NotImplementedError

    def token_mask(self, batch: Mapping[str, Tensor]) -> Tensor:
        """A mask of [rows, tokens], which is false for padding."""
        raise NotImplementedError

    def length_of(self, example: Example) -> int:
        """The example's number of tokens."""
        raise NotImplementedError

    def key_of(self, example: Example) -> Hashable:
        """What two examples with the same input share."""
        raise NotImplementedError

    def hashed(self, example: Example, label_names: Sequence[str]) -> list[object]:
        """What a data set's fingerprint covers of an example."""
        return as_lists(example, sorted(example))

    def padded_names(self, batch: Batch) -> list[str]:
        """The batch's tensors whose second dimension varies from batch to batch."""
        return []

    def irregularity(self, batch: Batch, label_names: Sequence[str]) -> str | None:
        """Why padding the batch further might change its meaning or hide a fault, if so."""
        return None


@dataclass(frozen=True, kw_only=True)
class TextFormat(InputFormat):
    """Token ids. An example has `input_ids`, and may have `token_type_ids` and `attention_mask`."""

    vocab_size: int
    max_length: int
    pad_id: int | None
    token_types: int = 0  # none are passed to a model that has no table of them
    exports_types: bool = True
    labels: Literal["per_text", "per_token", "target_text"] = "per_text"
    target_vocab_size: int = 0  # of a decoder that has inputs of its own
    end_id: int | None = None  # that each text must end in, as transformers' BART classifier needs

    def collate(self, examples: Sequence[Example]) -> Batch:
        lengths, pad = lengths_of(examples, "input_ids", self.max_length), self.pad_id or 0
        pad = pad if 0 <= pad < self.vocab_size else 0
        batch = {
            "input_ids": padded(examples, "input_ids", lengths, padding=pad),
            "attention_mask": padded(examples, "attention_mask", lengths, padding=0, default=1),
        }
        check_range("token id", batch["input_ids"], self.vocab_size)
        if self.token_types:
            batch["token_type_ids"] = padded(examples, "token_type_ids", lengths, padding=0)
            check_range("token type", batch["token_type_ids"], self.token_types)
        return batch

    def random_batch(self, count: int, length: int) -> Batch:
        ranges = {"input_ids": (_FIRST_ORDINARY_ID, self.vocab_size), "attention_mask": (1, 2)}
        if self.token_types > 1 and self.exports_types:
            ranges["token_type_ids"] = 0, self.token_types
        if self.target_vocab_size:
            ranges["decoder_input_ids"] = _FIRST_ORDINARY_ID, self.target_vocab_size
        generator = torch.Generator().manual_seed(0)
        batch = {
            name: torch.randint(min(least, limit - 1), limit, (count, length), generator=generator)
            for name, (least, limit) in ranges.items()
        }
        if (end := self.end_id) is not None:
            ids = batch["input_ids"]
            ids[ids == end], ids[:, -1] = (end + 1) % self.vocab_size, end
        return batch

    def token_mask(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch["attention_mask"] != 0

    def length_of(self, example: Example) -> int:
        return len(example["input_ids"])

    def key_of(self, example: Example) -> Hashable:
        return tuple(example["input_ids"])

    def hashed(self, example: Example, label_names: Sequence[str]) -> list[object]:
        pair = example.keys() & {"pair_input_ids"}
        return as_lists(example, ["input_ids", "token_type_ids", *label_names, *pair])

    def padded_names(self, batch: Batch) -> list[str]:
        pads_labels = self.labels != "per_text"
        return [name for name in batch if name in _PER_TOKEN or (name == "labels" and pads_labels)]

    def irregularity(self, batch: Batch, label_names: Sequence[str]) -> str | None:
        if others := [name for name in batch if name not in (*_PER_TOKEN, *label_names)]:
            return f"a batch has {others[0]}"
        for ids, mask in ("input_ids", "attention_mask"), ("pair_input_ids", "pair_attention_mask"):
            if (ids in batch or ids == "input_ids") and not (ids in batch and mask in batch):
                return f"a batch lacks {mask if ids in batch else ids}"
        padded_names, rows = self.padded_names(batch), batch["input_ids"].shape[:1]
        for name, values in batch.items():
            is_regular = values.shape[:1] == rows and values.numel() > 0
            if name in padded_names:
                ids = _PER_TOKEN.get(name, name if self.labels == "target_text" else "input_ids")
                is_regular &= ids in batch and values.shape == batch[ids].shape[:2]
                is_regular &= values.dim() == 2
            if not is_regular:
                return f"a batch's {name} has the shape {list(values.shape)}"
        return None
