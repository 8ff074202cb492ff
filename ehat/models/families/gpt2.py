"""GPT-2 (Radford et al., 2019). Positions count real tokens, so padding may be on either side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import initialization

from ...types import Config
from ..family import Classifier, Family
from ..layers.parts import LayerTable, Linear, Projection


class TransposedLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.bias, self.deviation = nn.Parameter(torch.empty(out_features)), deviation

    def initialise(self) -> None:
        initialization.normal_(self.weight, std=self.deviation)
        initialization.zeros_(self.bias)


@dataclass(frozen=True)
class Transposed(Linear):
    is_damped: bool = False  # as what adds to the residual starts out

    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        damping = math.sqrt(2 * config.num_hidden_layers) if self.is_damped else 1
        deviation = config.initializer_range / damping
        return TransposedLinear(inputs[0], len(inputs) * outputs, deviation)

    def read(self, module: nn.Linear, parts: int, heads: int) -> list[Projection]:
        return [Projection(module.weight, module.bias, parts, transposed=True)]


FAMILY = Family(
    model_types=("gpt2",),
    prefix="transformer",
    backbone={"tokens": "wte", "positions": "wpe", "layers": "h", "final_norm": "ln_f"},
    layer=LayerTable(
        attention_norm="ln_1",
        ffn_norm="ln_2",
        qkv=Transposed("attn.c_attn"),
        out=Transposed("attn.c_proj", is_damped=True),
        up=Transposed("mlp.c_fc"),
        down=Transposed("mlp.c_proj", is_damped=True),
    ),
    classifier=Classifier("score", bias=False),
    is_causal=True,
    pre_norm=True,
    has_padding_token=False,
    positions="real_tokens",
    attention_scale=lambda config: None if config.scale_attn_weights else 1.0,
    ffn_size="n_inner",
    activation="activation_function",
    norm_eps="layer_norm_epsilon",
    dropout={
        "embedding": "embd_pdrop",
        "attention": "attn_pdrop",
        **dict.fromkeys(("output", "ffn"), "resid_pdrop"),
        "TokenClassification": ("classifier_dropout", "hidden_dropout", 0.1),
    },
    supported={"scale_attn_by_inverse_layer_idx": [False]},
)
