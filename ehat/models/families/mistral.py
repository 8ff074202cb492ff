"""Mistral: Llama, which may have a window in every layer."""

from dataclasses import replace

from . import llama

FAMILY = replace(
    llama.FAMILY,
    model_types=("mistral",),
    window=lambda config, layer: config.sliding_window,
    heads_must_divide_width=False,
    supported={"layer_types": [None]},
)
