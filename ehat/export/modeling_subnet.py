"""A stock BERT, RoBERTa or GPT whose layers have sizes of their own. It needs only transformers."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.pytorch_utils import Conv1D


class Reshaped(transformers.PreTrainedModel):
    """Goes before the stock class."""

    def __init__(self, config: Any) -> None:
        if not hasattr(config, "ehat_shape"):
            super().__init__(config)
            return
        # The stored count is one that the stock class refuses, lest it load with the wrong heads.
        stored, config.num_attention_heads = config.num_attention_heads, 1
        super().__init__(config)
        config.num_attention_heads, shape = stored, config.ehat_shape
        is_gpt = config.model_type in ("gpt2", "gpt_neo")
        for number, layer in enumerate(
            self.base_model.h if is_gpt else self.base_model.encoder.layer
        ):
            own = copy.copy(config)
            own.num_attention_heads = shape["num_heads"][number]
            if "head_sizes" in shape:
                own.hidden_size = own.num_attention_heads * shape["head_sizes"][number]
            reshape = {"gpt2": _gpt2, "gpt_neo": _neo}.get(config.model_type, _bert)
            reshape(
                layer, number, own, config.hidden_size, shape["ffn_sizes"][number]
            ).config = config


def _bert(layer: Any, number: int, own: Any, hidden: int, ffn: int) -> Any:
    attention = layer.attention.self = type(layer.attention.self)(own, layer_idx=number)
    for name in "query", "key", "value":
        setattr(attention, name, nn.Linear(hidden, own.hidden_size))
    layer.attention.output.dense = nn.Linear(own.hidden_size, hidden)
    layer.intermediate.dense, layer.output.dense = nn.Linear(hidden, ffn), nn.Linear(ffn, hidden)
    return attention


def _gpt2(layer: Any, number: int, own: Any, hidden: int, ffn: int) -> Any:
    layer.attn, width = type(layer.attn)(own, layer_idx=number), own.hidden_size
    layer.attn.c_attn, layer.attn.c_proj = Conv1D(3 * width, hidden), Conv1D(hidden, width)
    layer.mlp.c_fc, layer.mlp.c_proj = Conv1D(ffn, hidden), Conv1D(hidden, ffn)
    return layer.attn


def _neo(layer: Any, number: int, own: Any, hidden: int, ffn: int) -> Any:
    layer.attn = type(layer.attn)(own, number)
    attention = layer.attn.attention
    for name in "q_proj", "k_proj", "v_proj":
        setattr(attention, name, nn.Linear(hidden, own.hidden_size, bias=False))
    attention.out_proj = nn.Linear(own.hidden_size, hidden)
    layer.mlp.c_fc, layer.mlp.c_proj = nn.Linear(hidden, ffn), nn.Linear(ffn, hidden)
    return attention


class WithValue(transformers.PreTrainedModel):
    """A second head on the classifier's features. Its value is the last column of the logits."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.regressor = nn.Linear(config.hidden_size, 1)
        head: Any = self.score if hasattr(self, "score") else self.classifier
        head = head.out_proj if hasattr(head, "out_proj") else head
        head.register_forward_hook(self._add_value)

    def _add_value(self, _: nn.Module, features: tuple[Tensor], logits: Tensor) -> Tensor:
        return torch.cat([logits, self.regressor(*features)], -1)


class PooledByMask(transformers.PreTrainedModel):
    """A GPT classifier reads each text's end token, which the stock class takes for padding."""

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None
    ) -> SequenceClassifierOutput:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        out = self.base_model(
            input_ids, attention_mask=mask, position_ids=positions, use_cache=False
        )
        last = (positions * mask + mask).argmax(1)[:, None, None]
        logits = self.score(out[0].gather(1, last.expand(-1, 1, out[0].size(2)))[:, 0])
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)
