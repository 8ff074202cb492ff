"""Masked-LM pretraining, whose last layer and head compute only the masked tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_outputs import MaskedLMOutput

import ehat_kernels as ek

from ..errors import InputError
from ..spaces import Subnet
from .bert import WordHead
from .labels import IGNORED_LABEL, as_classes, sequences_in_use
from .packing import Read
from .sizes import SizeLike, Sizes
from .supernet import Supernet, beside
from .trace import Trace


class SupernetForMaskedLM(Supernet):
    """The output layer is the word table. With `labels`, the logits are never stored, and only
    the loss is returned."""

    predicts_tokens = True
    _keys_to_ignore_on_load_unexpected = [r"\.decoder\.(weight|bias)$"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        if not getattr(config, "tie_word_embeddings", True):
            raise InputError("the model has tie_word_embeddings off, but eHAT's are always tied")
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
        num_examples: SizeLike | None = None,
        trace: Trace | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Takes a padded batch. `labels` is -100 for the tokens that are not to be predicted."""
        sizes = self.sizes_for(subnet)
        mask = beside(input_ids, "attention_mask", attention_mask, 1)
        read: Read = "all"
        if labels is not None:
            labels = beside(input_ids, "labels", labels, IGNORED_LABEL)
            if (in_use := sequences_in_use(input_ids, num_examples)) is not None:
                labels = labels.where(in_use[:, None], IGNORED_LABEL)
            read = labels != IGNORED_LABEL
        rows = self._encode(input_ids, mask, token_type_ids, sizes, read, trace)

        head, dense, norm, activation = self.body.word_head(self)
        width, count = sizes.hidden_size, rows.packing.rows
        block: dict[str, Any] = {"in_features": width, "rows": count}
        x = norm(dense(rows.x, width, activation=activation, **block), width=width, rows=count)
        layer = x, self.get_input_embeddings().weight, head.bias
        if labels is None:
            out = MaskedLMOutput(logits=rows.padded(ek.sliced_linear(*layer, **block), mask, 0))
        else:
            targets = labels.take(rows.places)
            if trace is not None:
                trace.outputs.append((ek.sliced_linear(*layer, **block), targets != IGNORED_LABEL))
            out = MaskedLMOutput(loss=ek.sliced_cross_entropy(*layer, targets, **block))
        return self._returned(out, return_dict)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (batch["labels"] != IGNORED_LABEL).sum(1)

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        labels = batch["labels"]
        as_classes(labels[labels != IGNORED_LABEL], self.config.vocab_size)
        return {"labels": labels.long()}

    def set_input_embeddings(self, table: nn.Embedding) -> None:
        super().set_input_embeddings(table)
        head = self.body.word_head(self)[0]
        growth = table.num_embeddings - len(head.bias)
        head.bias = nn.Parameter(nn.functional.pad(head.bias.detach(), (0, growth)))

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, WordHead):
            initialization.zeros_(module.bias)

    def _head_parameters(self, subnet: Subnet) -> int:
        return (subnet.hidden_size + 3) * subnet.hidden_size + self.config.vocab_size

    def _head_macs(self, subnet: Subnet, length: int) -> int:
        return length * subnet.hidden_size * (subnet.hidden_size + 1 + self.config.vocab_size)
