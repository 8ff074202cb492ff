"""GPT-Neo: GPT-2 with plain linears, unscaled attention, and a window in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from ...types import Config
from ..layers.parts import LayerTable, Linear
from . import gpt2


def _window(config: Config, layer: int) -> int | None:
    return config.window_size if config.attention_layers[layer] == "local" else None


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    kinds = [config.attention_layers[layer] for layer in layers]
    config.attention_layers, config.attention_types = kinds, [[kinds, 1]]


FAMILY = replace(
    gpt2.FAMILY,
    model_types=("gpt_neo",),
    layer=LayerTable(
        attention_norm="ln_1",
        ffn_norm="ln_2",
        query=Linear("attn.attention.q_proj", bias=False),
        key=Linear("attn.attention.k_proj", bias=False),
        value=Linear("attn.attention.v_proj", bias=False),
        out="attn.attention.out_proj",
        up="mlp.c_fc",
        down="mlp.c_proj",
    ),
    window=_window,
    attention_scale=lambda config: 1.0,
    keep_layers=_keep_layers,
    ffn_size="intermediate_size",
    dropout={
        "embedding": "embed_dropout",
        "attention": "attention_dropout",
        **dict.fromkeys(("output", "ffn"), "resid_dropout"),
        "TokenClassification": "classifier_dropout",
    },
)
