"""The `triton` back end. Its kernels read every `Size` on the device, and never wait for it."""

from ..interface import Kernels, LinearSpec
from . import (
    adamw,
    add,
    card,
    cross_entropy,
    divergence,
    dropout,
    embedding,
    gate,
    layer_norm,
    rotary,
)
from .attention import launchers as attention_launchers
from .launch import device_type
from .matmul import cast, launchers as matmul_launchers

__all__ = ["TritonKernels", "device_type"]


class TritonKernels(Kernels):
    is_for_gpu = has_tapes = adamw_zeroes_grads = True

    def for_tape(self, spec: LinearSpec) -> Kernels | None:
        return self

    check_device = staticmethod(card.check)
    linear_operands = staticmethod(cast.linear_operands)
    linear_forward = staticmethod(matmul_launchers.linear_forward)
    linear_input_grad = staticmethod(matmul_launchers.linear_input_grad)
    linear_parameter_grads = staticmethod(matmul_launchers.linear_parameter_grads)
    attention_forward = staticmethod(attention_launchers.attention_forward)
    attention_backward = staticmethod(attention_launchers.attention_backward)
    layer_norm_forward = staticmethod(layer_norm.layer_norm_forward)
    layer_norm_backward = staticmethod(layer_norm.layer_norm_backward)
    embedding_forward = staticmethod(embedding.embedding_forward)
    embedding_backward = staticmethod(embedding.embedding_backward)
    dropout = staticmethod(dropout.dropout)
    add = staticmethod(add.add)
    cross_entropy = staticmethod(cross_entropy.cross_entropy)
    divergence = staticmethod(divergence.divergence)
    rotary = staticmethod(rotary.rotary)
    gate = staticmethod(gate.gate)
    adamw = staticmethod(adamw.adamw)
