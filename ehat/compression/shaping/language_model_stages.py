"""A language model's stages, whose last fit reads far more text than its ordering."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...pruning.curvature import weights_by_position
from ...spaces import Architecture
from ...training.launch import has_bf16
from ...types import Batch
from .single_stack_stages import SingleStackStages
from .stages import BATCH_TOKENS, Student

_MOST_BYTES = 3e9  # of the activations that a fit holds
_STREAMS, _INNERS = 9, 2  # the tensors of each width that it holds for a token


@dataclass
class LanguageModelStages(SingleStackStages):
    """A short text shows few of a language model's neurons at work, and a fit learns that text by
    heart. Fitting on more gains more than training for as long."""

    @property
    def in_bf16(self) -> bool:
        return has_bf16(cpu=self.source.device.type == "cpu")

    def fits(self, subnets: Sequence[Architecture], stage: str | None = None) -> list[Student]:
        if stage is not None or not (more := self._further_text(len(subnets))):
            return super().fits(subnets, stage)
        measured = self._ordering.token_weights
        guessed = weights_by_position(measured, *map(self._positions, (self._calibration, more)))
        return self._fitted(subnets, self._calibration + more, torch.cat([measured, guessed], 1))

    def _further_text(self, fits: int) -> list[Batch]:
        full, ordered = self.shapes.full, len(self._positions(self._calibration))
        token_bytes = 4 * fits * (_STREAMS * full.hidden_size + _INNERS * max(full.ffn_sizes))
        tokens = min(self.tokens("fitting", fits), _MOST_BYTES / token_bytes - ordered)
        first = sum(len(batch["input_ids"]) for batch in self._calibration)
        rows = range(len(self.training))[first:][: max(int(tokens / self.training.mean_length), 0)]
        return self.training.batches_of(rows, 2 * BATCH_TOKENS)

    def _positions(self, batches: Sequence[Batch]) -> Tensor:
        masks = (self.source.input_format.token_mask(batch) != 0 for batch in batches)
        return torch.cat([mask.cumsum(1)[mask] - 1 for mask in masks])
