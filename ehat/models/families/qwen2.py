"""Qwen2: Llama with biases on its queries, keys and values, and maybe a window in some layers."""

from dataclasses import replace

from ...types import Config
from ..family import is_sliding, keep_layer_types
from ..sublayers import Mask
from . import llama


def _mask(config: Config, layer: int) -> Mask:
    return Mask(causal=True, window=config.sliding_window if is_sliding(config, layer) else None)


FAMILY = replace(
    llama.FAMILY,
    model_types=("qwen2",),
    layer=llama.layer_table(qkv_bias=True),
    mask=_mask,
    keep_layers=keep_layer_types,
    supported={},
)
