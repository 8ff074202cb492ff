"""Kernels that read only a super weight's active block. Names outside `__all__` are private."""

from .backends import BackendError, active_backend, use_backend
from .nn import (
    SlicedEmbedding,
    SlicedLayerNorm,
    SlicedLinear,
    SlicedMultiheadAttention,
    SlicedRMSNorm,
)
from .offsets import Offsets
from .ops.attention import attention
from .ops.cross_entropy import Teacher, sliced_cross_entropy
from .ops.dropout import dropout
from .ops.embedding import sliced_embedding
from .ops.feed_forward import sliced_feed_forward
from .ops.gated_feed_forward import sliced_gated_feed_forward
from .ops.layer_norm import AddNorm, sliced_layer_norm, sliced_rms_norm
from .ops.linear import sliced_linear, sliced_qkv
from .ops.multi_head_attention import sliced_multi_head_attention
from .ops.pre_norm import PreNorm
from .ops.rotary import rotary
from .ops.rotary_attention import sliced_rotary_attention
from .optim import SlicedAdamW
from .plain import to_plain
from .size import Size

__all__ = [
    "AddNorm",
    "BackendError",
    "Offsets",
    "PreNorm",
    "Size",
    "SlicedAdamW",
    "SlicedEmbedding",
    "SlicedLayerNorm",
    "SlicedLinear",
    "SlicedMultiheadAttention",
    "SlicedRMSNorm",
    "Teacher",
    "active_backend",
    "attention",
    "dropout",
    "rotary",
    "sliced_cross_entropy",
    "sliced_embedding",
    "sliced_feed_forward",
    "sliced_gated_feed_forward",
    "sliced_layer_norm",
    "sliced_linear",
    "sliced_multi_head_attention",
    "sliced_qkv",
    "sliced_rms_norm",
    "sliced_rotary_attention",
    "to_plain",
    "use_backend",
]
