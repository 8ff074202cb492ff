"""Phi-3 (Abdin et al., 2024): Mistral, with stacked projections."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from ...types import Config
from ..layers.parts import LayerTable, Linear, Projection
from ..layers.rotary import head_size
from . import llama


class GroupedQkv(Linear):
    """The queries' rows, followed by those of the keys and of the values, which may be fewer."""

    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        module = super().build(config, inputs, outputs)
        vars(module)["head_size"] = head_size(config)
        return module

    def read(self, module: nn.Linear, parts: int, heads: int) -> list[Projection]:
        queries = heads * vars(module)["head_size"]
        keys = (module.out_features - queries) // 2
        return [Projection(part, None) for part in module.weight.split([queries, keys, keys])]


FAMILY = replace(
    llama.FAMILY,
    model_types=("phi3",),
    layer=LayerTable(
        "rms",
        out=Linear("self_attn.o_proj", bias=False),
        grouped_qkv=GroupedQkv("self_attn.qkv_proj", bias=False),
        gate_up=Linear("mlp.gate_up_proj", bias=False),
        down=Linear("mlp.down_proj", bias=False),
        attention_norm="input_layernorm",
        ffn_norm="post_attention_layernorm",
    ),
    window=lambda config, layer: config.sliding_window,
    gguf_architecture="phi3",
    heads_must_divide_width=False,
    heads_must_fill_width=True,
    dropout={"attention": "attention_dropout", **dict.fromkeys(("output", "ffn"), "resid_pdrop")},
    supported={},
)
