"""Extractive question answering: where the answer starts and ends."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import QuestionAnsweringModelOutput

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Subnet
from ...types import Batch, Config, Example
from ..agreement import SpanAgreement
from ..families import WITH_TOKEN_TASKS
from ..inputs import as_inputs, sequences_in_use
from ..labels import IGNORED_LABEL, as_classes, at_least_fp32, numbers
from ..layers.captured import CapturedOutputs
from ..layers.packing import to_device
from ..layers.parts import find, place
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import dropped
from .base import TextSupernet

PADDING_LOGIT = -1e30


class SupernetForQuestionAnswering(TextSupernet):
    """A reader of spans. Padding gets a logit of -1e30, so that no loss depends on its batch."""

    auto_class, model_types = "QuestionAnswering", WITH_TOKEN_TASKS
    label_names = ("start_positions", "end_positions")
    agreement = SpanAgreement()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._add_transform()
        place(self, self.family.span_output, ek.SlicedLinear(config.hidden_size, 2))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> QuestionAnsweringModelOutput | tuple[Tensor, ...]:
        """Takes a padded batch. A position outside its sequence is left out of the loss."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        mask = inputs.mask
        rows = self.backbone(inputs, sizes, "all", captured, output_hidden_states)
        width, count = sizes.hidden_size, rows.packing.rows
        x = dropped(self._transformed(rows.x, width, count), sizes.head_dropout)
        packed = find(self, self.family.span_output)(x, in_features=width, rows=count)
        logits = rows.padded(at_least_fp32(packed), mask, fill=PADDING_LOGIT)
        start, end = logits.permute(2, 0, 1).contiguous()
        in_use = sequences_in_use(mask, num_examples)
        if captured is not None:
            captured.outputs += [(start, in_use), (end, in_use)]
        loss = None
        if start_positions is not None and end_positions is not None:
            real = mask != 0 if in_use is None else (mask != 0) & in_use[:, None]
            loss = (_loss(start, start_positions, real) + _loss(end, end_positions, real)) / 2
        out = QuestionAnsweringModelOutput(loss, start, end, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        lengths = batch["attention_mask"].sum(1)
        labels = {name: numbers(examples, name) for name in self.label_names}
        for name, positions in labels.items():
            if len(wrong := positions[(positions < 0) | (positions >= lengths)]):
                raise InputError(f"{name} has {wrong[0]:.0f}, which is outside its example")
        return {name: as_classes(values, int(lengths.max())) for name, values in labels.items()}

    def placeholder_labels(self, example: Example) -> Example:
        return dict.fromkeys(self.label_names, 0)

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return self._first_readers(find(self, self.family.span_output))

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        first = self._transform_size(hidden)
        return first + 2 * (hidden + 1), length * (first + 2 * hidden)


def _loss(logits: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    if positions.numel() != len(logits):
        raise InputError(f"{positions.numel()} positions were given for {len(logits)} sequences")
    positions = to_device(positions.flatten().long(), real.device)
    columns = torch.arange(real.size(1), device=real.device)
    inside = (real & (columns == positions[:, None])).any(1)
    return F.cross_entropy(logits, to_device(positions.where(inside, IGNORED_LABEL), logits.device))
