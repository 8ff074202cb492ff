"""Qwen3: Qwen2 without the biases, and with a norm of each query and key head."""

from dataclasses import replace

from . import llama, qwen2

FAMILY = replace(
    qwen2.FAMILY,
    model_types=("qwen3",),
    layer=llama.layer_table(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
    gguf_architecture="qwen3",
    heads_must_fill_width=False,
    embedder_may_drop_heads=True,
    supported={"attention_bias": [False]},
)
