"""MPNet (Song et al., 2020): RoBERTa without token types, and with a learned bias by distance."""

from dataclasses import replace

from ..layers.distances import bias_by_distance
from ..layers.parts import LayerTable
from . import roberta

_REACH, _BUCKETS = 128, 32

FAMILY = replace(
    roberta.FAMILY,
    model_types=("mpnet",),
    prefix="mpnet",
    backbone={role: path for role, path in roberta.FAMILY.backbone.items() if role != "types"}
    | {"head_bias": "encoder.relative_attention_bias"},
    layer=LayerTable(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        ffn_norm="output.LayerNorm",
    ),
    pooler="mpnet.pooler.dense",
    relative_bias=lambda table, heads, keys: bias_by_distance(table, _REACH, looks_ahead=True),
    # transformers' MPNet has these two built in, whatever its config says.
    supported={"pad_token_id": [1], "relative_attention_num_buckets": [_BUCKETS]},
)
