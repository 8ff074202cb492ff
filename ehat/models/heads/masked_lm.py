"""Masked-LM pretraining, whose last layer and head compute only the masked tokens."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import MaskedLMOutput

import ehat_kernels as ek

from ...spaces import Subnet
from ..labels import IGNORED_LABEL, as_token_labels, sequences_in_use
from ..packing import Read
from ..sizes import SizeLike, Sizes
from ..stack import ENCODERS, StackSupernet
from ..supernet import beside
from ..trace import Trace
from .word_output import WordOutput, wants_logits


class SupernetForMaskedLM(StackSupernet):
    """The output layer is the word table."""

    bodies, token_labels = ENCODERS, "masked"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        norm = ek.SlicedLayerNorm(hidden, config.layer_norm_eps)
        self.body.add_word_head(self, ek.SlicedLinear(hidden, hidden), norm)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        output_logits: bool | None = None,
        num_examples: SizeLike | None = None,
        trace: Trace | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """`labels` is -100 for the tokens that are not to be predicted. In training with labels
        there are no logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        mask = beside(input_ids, "attention_mask", attention_mask, 1)
        with_logits = wants_logits(output_logits, labels, self.training)
        read: Read = "all"
        if labels is not None:
            labels = beside(input_ids, "labels", labels, IGNORED_LABEL)
            if (in_use := sequences_in_use(input_ids, num_examples)) is not None:
                labels = labels.where(in_use[:, None], IGNORED_LABEL)
            labels = labels.where(mask != 0, IGNORED_LABEL)
            read = "all" if with_logits else labels != IGNORED_LABEL
        rows = self._encode(
            input_ids, mask, token_type_ids, sizes, read, trace, output_hidden_states
        )

        head, dense, norm, activation = self.body.word_head(self)
        width, count = sizes.hidden_size, rows.packing.rows
        x = dense(rows.x, width, activation=activation, in_features=width, rows=count)
        rows = rows._replace(x=norm(x, width=width, rows=count))
        words = WordOutput(rows, width, self.body.word_table.weight, head.bias)
        loss = None if labels is None else words.loss(labels, trace)
        logits = words.logits(mask) if with_logits else None
        out = MaskedLMOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def tied_outputs(self) -> dict[str, Tensor]:
        head = self.body.word_head(self)[0]
        name = next(name for name, module in self.named_modules() if module is head)
        return {
            f"{name}.decoder.weight": self.body.word_table.weight,
            f"{name}.decoder.bias": head.bias,
        }

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (batch["labels"] != IGNORED_LABEL).sum(1)

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return as_token_labels(batch["labels"], self.config.vocab_size)

    def set_input_embeddings(self, table: nn.Embedding) -> None:
        super().set_input_embeddings(table)
        head = self.body.word_head(self)[0]
        growth = table.num_embeddings - len(head.bias)
        head.bias = nn.Parameter(nn.functional.pad(head.bias.detach(), (0, growth)))

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        words = self.config.vocab_size
        return (hidden + 3) * hidden + words, length * hidden * (hidden + 1 + words)
