"""Llama (Touvron et al., 2023): RMSNorm, rotary positions, grouped queries and a gated FFN."""

from ..family import Classifier, Family
from ..layers.parts import LayerTable, Linear
from ..layers.rotary import Rotary


def layer_table(qkv_bias: bool = False, **head_norms: str) -> LayerTable:
    return LayerTable(
        "rms",
        query=Linear("self_attn.q_proj", bias=qkv_bias),
        key=Linear("self_attn.k_proj", bias=qkv_bias),
        value=Linear("self_attn.v_proj", bias=qkv_bias),
        out=Linear("self_attn.o_proj", bias=False),
        **head_norms,
        gate=Linear("mlp.gate_proj", bias=False),
        up=Linear("mlp.up_proj", bias=False),
        down=Linear("mlp.down_proj", bias=False),
        attention_norm="input_layernorm",
        ffn_norm="post_attention_layernorm",
    )


FAMILY = Family(
    model_types=("llama",),
    prefix="model",
    backbone={"tokens": "embed_tokens", "layers": "layers", "final_norm": "norm"},
    layer=layer_table(),
    classifier=Classifier("score", bias=False),
    is_causal=True,
    pre_norm=True,
    positions="real_tokens",
    rotary=lambda config, layer: Rotary.of(config, config.rope_parameters),
    has_grouped_queries=True,
    may_untie=True,
    supports_token_tasks=False,
    uses_chat_template=True,
    gguf_architecture="llama",
    heads_must_divide_width=True,
    norm_eps="rms_norm_eps",
    dropout={"attention": "attention_dropout"},
    supported={"attention_bias": [False], "mlp_bias": [False]},
)
