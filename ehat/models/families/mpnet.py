"""MPNet (Song et al., 2020): RoBERTa without token types, and with a learned bias by distance."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..layers.parts import LayerTable
from ..layers.sizes import SizeLike
from . import roberta

_REACH, _EXACT, _BUCKETS_A_SIDE = 128, 8, 16


@cache
def _buckets(device: torch.device) -> Tensor:
    """Each distance's bucket, as in T5. Near ones have one each, and others share wider ones."""
    with torch.inference_mode(False):
        ahead = torch.arange(-_REACH, _REACH + 1, device="cpu")
        steps = (ahead.abs().clamp(min=_EXACT) / _EXACT).log() / math.log(_REACH / _EXACT)
        far = (_EXACT + (steps * _EXACT).long()).clamp(max=_BUCKETS_A_SIDE - 1)
        bucket = ahead.abs().where(ahead.abs() < _EXACT, far)
        return (bucket + _BUCKETS_A_SIDE * (ahead > 0)).to(device)


def _relative_bias(table: Tensor, heads: SizeLike, keys: int) -> Tensor:
    return table.T.index_select(1, _buckets(table.device))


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
    relative_bias=_relative_bias,
    # transformers' MPNet has these two built in, whatever its config says.
    supported={"pad_token_id": [1], "relative_attention_num_buckets": [2 * _BUCKETS_A_SIDE]},
)
