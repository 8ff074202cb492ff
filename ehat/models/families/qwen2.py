"""Qwen2: Llama with biases on its queries, keys and values, and maybe a window in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from ...types import Config
from ..windows import is_sliding, keep_layer_types
from . import llama


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    """Also restates how many layers precede the first with a window, which some servers go by."""
    keep_layer_types(config, layers)
    if "sliding_attention" in config.layer_types:
        config.max_window_layers = config.layer_types.index("sliding_attention")


FAMILY = replace(
    llama.FAMILY,
    model_types=("qwen2",),
    layer=llama.layer_table(qkv_bias=True),
    window=lambda config, layer: config.sliding_window if is_sliding(config, layer) else None,
    keep_layers=_keep_layers,
    gguf_architecture="qwen2",
    heads_must_divide_width=False,
    heads_must_fill_width=True,
    supported={},
)
