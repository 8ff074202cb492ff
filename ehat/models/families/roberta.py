"""RoBERTa: BERT's layers, with other positions and other names for its heads."""

from typing import Any

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ...errors import InputError
from ..packing import PackedBatch
from ..parts import group
from ..sizes import Sizes
from .bert import BertBody, WordHead


class RobertaBody(BertBody):
    prefix = "roberta"

    @property
    def padding_position(self) -> int:
        if self.config.pad_token_id is None or self.config.pad_token_id < 0:
            raise InputError("the model has no pad_token_id, from which its positions count")
        return int(self.config.pad_token_id)

    @property
    def max_length(self) -> int:
        return super().max_length - self.padding_position - 1

    def positions(self, input_ids: Tensor, batch: PackedBatch) -> Tensor:
        is_token = input_ids != self.padding_position
        return batch.take(is_token.cumsum(1) * is_token + self.padding_position)

    def add_classifier(self, model: Any) -> None:
        hidden, labels = self.config.hidden_size, self.config.num_labels
        dense, out_proj = ek.SlicedLinear(hidden, hidden), ek.SlicedLinear(hidden, labels)
        model.classifier = group(dense=dense, out_proj=out_proj)

    def pool(self, model: Any, x: Tensor, sizes: Sizes) -> Tensor:
        width, head = sizes.hidden_size, model.classifier
        x = head["dense"](ek.dropout(x, sizes.head_dropout), width, in_features=width)
        return torch.tanh(x)

    def class_layer(self, model: Any) -> ek.SlicedLinear:
        return model.classifier["out_proj"]

    def add_word_head(self, model: Any, dense: nn.Module, norm: nn.Module) -> None:
        model.lm_head = WordHead(self.config, dense=dense, layer_norm=norm)

    def word_head(self, model: Any) -> tuple[WordHead, Any, Any, str]:
        return model.lm_head, model.lm_head.dense, model.lm_head.layer_norm, "gelu"
