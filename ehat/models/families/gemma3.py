"""Gemma 3's text model (Gemma Team, 2025): Qwen3, with a norm after each sublayer too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...types import Config
from ..layers.parts import LayerTable, Linear
from ..windows import global_period, is_sliding, keep_layer_types, periodic_layers, rotary_of
from . import llama


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    """Also restates the pattern, which older servers go by."""
    if period := global_period(config, layers, first=False):
        config.sliding_window_pattern = config._sliding_window_pattern = period
    keep_layer_types(config, layers)


FAMILY = replace(
    llama.FAMILY,
    model_types=("gemma3_text",),
    layer=LayerTable(
        "offset_rms",
        query=Linear("self_attn.q_proj", bias=False),
        key=Linear("self_attn.k_proj", bias=False),
        value=Linear("self_attn.v_proj", bias=False),
        out=Linear("self_attn.o_proj", bias=False),
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        gate=Linear("mlp.gate_proj", bias=False),
        up=Linear("mlp.up_proj", bias=False),
        down=Linear("mlp.down_proj", bias=False),
        attention_norm="input_layernorm",
        attention_output_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        ffn_output_norm="post_feedforward_layernorm",
    ),
    window=lambda config, layer: config.sliding_window if is_sliding(config, layer) else None,
    rotary=rotary_of,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    scales_embeddings=True,
    gguf_architecture="gemma3",
    keep_layers=_keep_layers,
    served_layers=partial(periodic_layers, first=False),  # all that llama.cpp knows
    activation="hidden_activation",
    supported={
        "attention_bias": [False],
        "attn_logit_softcapping": [None],
        "final_logit_softcapping": [None],
        "use_bidirectional_attention": [False, None],
    },
    other_keys=("rope_local_base_freq", "sliding_window_pattern", "cache_implementation"),
)
