"""Mistral: Llama, which may have a window in every layer."""

from dataclasses import replace

from ..layers.sublayers import AttentionOptions
from . import llama

FAMILY = replace(
    llama.FAMILY,
    model_types=("mistral",),
    attention_options=lambda config, layer: AttentionOptions(
        causal=True, window=config.sliding_window
    ),
    heads_must_divide_width=False,
    supported={"layer_types": [None]},
)
