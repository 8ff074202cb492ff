"""The product in the middle of a gated FFN, such as SwiGLU."""

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.interface import GateSpec, Kernels
from ..memory import empty_like
from ..size import SizeLike
from .base.autograd import Context, apply, keep, opaque_backward
from .base.checks import active_input, with_batch_shape
from .base.registering import Flags, Kept, Operator, Tensors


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
    def forward(ctx: Context, kernels: Kernels, spec: GateSpec, gate: Tensor, up: Tensor) -> Tensor:
        keep(ctx, kernels, spec)
        ctx.save_for_backward(gate, up)
        return operator.forward(kernels, spec, (), (gate, up))[0]

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, spec), (gate, up) = ctx.call, ctx.saved_tensors
        return None, None, *operator.backward(kernels, spec, grad, (), (gate, up))


_Inputs = tuple[Tensor, Tensor]  # the gate and the up projection


class _Operator(Operator[GateSpec, _Inputs]):
    def reference(self, spec: GateSpec, inputs: _Inputs) -> Tensor:
        return reference.gate(spec, *inputs)

    def forward(
        self, kernels: Kernels, spec: GateSpec, wanted: Flags, inputs: _Inputs
    ) -> list[Tensor]:
        kernels.gate(spec, *inputs, product := empty_like(inputs[0]), ())
        return [product]

    def backward(
        self, kernels: Kernels, spec: GateSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        product, *grads = (empty_like(grad) for _ in range(3))
        kernels.gate(spec, *inputs, product, [grad.contiguous(), *grads])
        return grads


operator = _Operator("gate", "Tensor gate, Tensor up", GateSpec)
