"""Pads examples into a batch, and checks them here, where raising does not stall a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..models.labels import IGNORED_LABEL, check_range
from ..models.supernet import Supernet
from .examples import Example

Batch = dict[str, Tensor]
Seed = Sequence[int]


class Collator:
    """An example holds `input_ids` and the model's labels, and may hold `token_type_ids` and
    `attention_mask`. Without labels, a masked LM's is masked here, and a causal LM's is its own."""

    def __init__(self, model: Supernet, tokenizer: Any = None, mask_rate: float = 0.15) -> None:
        self._model, self._mask_rate = model, mask_rate
        self._mask_id = getattr(tokenizer, "mask_token_id", None)
        if model.token_labels == "masked" and self._mask_id is not None:
            self._is_word = np.ones(model.config.vocab_size, bool)
            self._is_word[tokenizer.all_special_ids] = False
            self._words = np.flatnonzero(self._is_word[: len(tokenizer)])

    def inputs(self, examples: Sequence[Example]) -> Batch:
        config, lengths = self._model.config, self._lengths(examples, "input_ids")
        words, pad = (
            getattr(config, "source_vocab_size", config.vocab_size),
            config.pad_token_id or 0,
        )
        batch = {
            "input_ids": _padded(examples, "input_ids", lengths, pad if 0 <= pad < words else 0),
            "attention_mask": _padded(examples, "attention_mask", lengths, 0, default=1),
        }
        check_range("token id", batch["input_ids"], words)
        if self._model.token_types:
            batch["token_type_ids"] = _padded(examples, "token_type_ids", lengths, 0)
            check_range("token type", batch["token_type_ids"], self._model.token_types)
        return batch

    def __call__(self, examples: Sequence[Example], seeds: Sequence[Seed]) -> Batch:
        """Each example's mask depends on its seed alone, not on its batch or rank."""
        model, batch = self._model, self.inputs(examples)
        if model.token_labels:
            lengths = self._lengths(
                examples, "labels" if model.token_labels == "target" else "input_ids"
            )
            labels = _padded(examples, "labels", lengths, IGNORED_LABEL, default=IGNORED_LABEL)
            rows = batch["input_ids"].numpy(), batch["attention_mask"].numpy(), labels.numpy()
            for example, seed, ids, real, own in zip(examples, seeds, *rows, strict=True):
                if "labels" not in example and model.token_labels == "masked":
                    self._mask(np.random.default_rng(seed), ids, real, own)
                elif "labels" not in example:
                    own[real != 0] = ids[real != 0]
            batch["labels"] = labels.double()
        else:
            for name in model.label_names:
                batch[name] = _numbers(name, _column(examples, name))
        return batch | model.checked_labels(batch)

    def _lengths(self, examples: Sequence[Example], key: str) -> np.ndarray:
        lengths = np.array([len(ids) for ids in _column(examples, key)])
        if not 1 <= lengths.min() <= lengths.max() <= (limit := self._model.max_length):
            wrong = lengths.max() if lengths.min() else 0
            raise InputError(f"an example is {wrong} tokens long, but 1 to {limit} fit the model")
        return lengths

    def _mask(
        self, rng: np.random.Generator, ids: np.ndarray, real: np.ndarray, labels: np.ndarray
    ) -> None:
        """BERT's rule: of the chosen tokens, 80% become the mask and 10% another word."""
        if self._mask_id is None:
            raise InputError("masking examples needs a tokenizer with a mask token")
        places = np.flatnonzero(self._is_word[ids] & (real != 0))
        chosen = rng.permutation(places)[: max(round(self._mask_rate * len(places)), 1)]
        labels[chosen], fate = ids[chosen], rng.random(len(chosen))
        replaced = chosen[fate >= 0.9]
        ids[chosen[fate < 0.8]], ids[replaced] = (
            self._mask_id,
            rng.choice(self._words, len(replaced)),
        )


def _column(examples: Sequence[Example], key: str) -> list[Any]:
    for example in examples:
        if key not in example:
            raise InputError(f"an example lacks the key {key!r}; it has {list(example)}")
    return [example[key] for example in examples]


def _numbers(name: str, values: list[Any]) -> Tensor:
    try:
        numbers = torch.from_numpy(np.array([np.asarray(value) for value in values], np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    return numbers.squeeze(1) if numbers.dim() > 1 else numbers


def _padded(
    examples: Sequence[Example], key: str, lengths: np.ndarray, padding: int, default: int = 0
) -> Tensor:
    rows = np.full((len(examples), lengths.max()), padding, np.int64)
    for row, example, length in zip(rows, examples, lengths, strict=True):
        if key in example and len(example[key]) != length:
            raise InputError(f"an example has {length} input_ids, but {len(example[key])} {key}")
        row[:length] = example.get(key, default)
    return torch.from_numpy(rows)
