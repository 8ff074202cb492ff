"""The product in the middle of a gated FFN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.interface import GateSpec, Kernels
from ..memory import empty_like
from ..size import SizeLike
from .checks import active_input, with_batch_shape
from .recording import Context, apply, keep, opaque_backward
from .registering import Operator, Tensors


def gated(
    gate: Tensor, up: Tensor, activation: str, *, rows: SizeLike | None, width: SizeLike
) -> Tensor:
    """`activation(gate) * up`, of two outputs of one linear call."""
    up = active_input("up", up, rows, width)[0]
    gate, rows, width, batch_shape = active_input("gate", gate, rows, width)
    spec, kernels = GateSpec(rows, width, activation), backends.select(gate.device, gate.dtype)
    out = operator(spec, gate, up) if kernels is None else apply(_Gated, kernels, spec, gate, up)
    return with_batch_shape(out, batch_shape)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, kernels: Kernels, spec: GateSpec, *factors: Tensor) -> Tensor:
        keep(ctx, kernels, spec)
        ctx.save_for_backward(*factors)
        return operator.forward(kernels, spec, (), *factors)[0]

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec = ctx.call
        return None, None, *operator.backward(kernels, spec, grad, (), *ctx.saved_tensors)


class _Operator(Operator):
    def reference(self, spec: GateSpec, *inputs: Any) -> Tensor:
        return reference.gate(spec, *inputs)

    def forward(self, kernels: Kernels, spec: Any, wanted: Sequence[bool], *inputs: Any) -> Tensors:
        kernels.gate(spec, inputs[0], inputs[1], product := empty_like(inputs[0]), ())
        return [product]

    def backward(
        self, kernels: Kernels, spec: GateSpec, grad: Tensor, kept: Tensors, *inputs: Any
    ) -> Tensors:
        product, *grads = (empty_like(grad) for _ in range(3))
        kernels.gate(spec, inputs[0], inputs[1], product, [grad.contiguous(), *grads])
        return grads


operator = _Operator("gate", "Tensor gate, Tensor up", GateSpec)
