"""Pads examples into a batch, and checks them here, where raising does not stall a GPU."""

from collections.abc import Sequence

from ..models.input_format import InputFormat
from ..models.supernet import Supernet
from ..types import Batch, Example, Tokenizer


class Collator:
    """Makes a model's batches, with labels. A masked LM's example that has none is masked here,
    and a causal LM's has its tokens as labels. The inputs may have another `input_format` than the
    model's own, as where a teacher needs sharper images."""

    def __init__(
        self,
        model: Supernet,
        tokenizer: Tokenizer | None = None,
        mask_rate: float = 0.15,
        input_format: InputFormat | None = None,
    ) -> None:
        self._model, self._masking = model, model.masking(tokenizer, mask_rate)
        self._input_format = input_format

    def inputs(self, examples: Sequence[Example]) -> Batch:
        return (self._input_format or self._model.input_format).collate(examples)

    def __call__(self, examples: Sequence[Example], seeds: Sequence[Sequence[int]]) -> Batch:
        """A labelled batch. Each example's mask depends on its seed, not on its batch or rank."""
        batch = self.inputs(examples)
        if self._masking is not None:
            examples = self._masking(examples, seeds, batch)
        return batch | self._model.collate_labels(examples, batch)
