"""Qwen2: Llama with biases on its queries, keys and values, and maybe a window in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from ...types import Config
from ..family import is_sliding, keep_layer_types
from ..layers.sublayers import AttentionOptions
from . import llama


def _attention_options(config: Config, layer: int) -> AttentionOptions:
    return AttentionOptions(
        causal=True, window=config.sliding_window if is_sliding(config, layer) else None
    )


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    """Some servers go by the number of layers before the first with a window."""
    keep_layer_types(config, layers)
    if "sliding_attention" in config.layer_types:
        config.max_window_layers = config.layer_types.index("sliding_attention")


FAMILY = replace(
    llama.FAMILY,
    model_types=("qwen2",),
    layer=llama.layer_table(qkv_bias=True),
    attention_options=_attention_options,
    keep_layers=_keep_layers,
    gguf_architecture="qwen2",
    heads_must_divide_width=False,
    heads_must_fill_width=True,
    supported={},
)
