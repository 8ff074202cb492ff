"""Pads examples into a batch, and checks them here, where raising does not stall a GPU."""

from collections.abc import Sequence

from ..models.labels import check_range, lengths_of, padded
from ..models.supernet import Supernet
from ..types import Batch, Example, Tokenizer


class Collator:
    """An example holds `input_ids` and the model's labels, and may hold `token_type_ids` and
    `attention_mask`. Without labels, a masked LM's is masked here, and a causal LM's is its own."""

    def __init__(
        self, model: Supernet, tokenizer: Tokenizer | None = None, mask_rate: float = 0.15
    ) -> None:
        self._model, self._masking = model, model.masking(tokenizer, mask_rate)

    def inputs(self, examples: Sequence[Example]) -> Batch:
        model, lengths = self._model, lengths_of(examples, "input_ids", self._model.max_length)
        words, pad = model.source_words, model.config.pad_token_id or 0
        batch = {
            "input_ids": padded(examples, "input_ids", lengths, pad if 0 <= pad < words else 0),
            "attention_mask": padded(examples, "attention_mask", lengths, 0, default=1),
        }
        check_range("token id", batch["input_ids"], words)
        if model.token_types:
            batch["token_type_ids"] = padded(examples, "token_type_ids", lengths, 0)
            check_range("token type", batch["token_type_ids"], model.token_types)
        return batch

    def __call__(self, examples: Sequence[Example], seeds: Sequence[Sequence[int]]) -> Batch:
        """Each example's mask depends on its seed alone, not on its batch or rank."""
        batch = self.inputs(examples)
        if self._masking is not None:
            examples = self._masking(examples, seeds, batch)
        return batch | self._model.collate_labels(examples, batch)
