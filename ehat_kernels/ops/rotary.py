"""Rotary position embeddings (RoPE), for the heads in a projection's leading channels."""

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import Kernels, RotarySpec
from ..memory import empty_like
from ..size import SizeLike, capacity
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import active_input, check_device, compute_dtype, with_batch_shape
from .base.registering import Flags, Kept, Operator, Tensors


@traceable
def rotary(
    x: Tensor, turns: Tensor, *, width: SizeLike | None = None, rows: SizeLike | None = None
) -> Tensor:
    """Rotates channels `i` and `i + head_size / 2` of each head, as transformers' Llama does.

    `turns` is float32, and has for each row of `x` the cosines of its angles and then their sines.
    Its last dimension so gives the head size.
    """
    compute_dtype({"x": x})
    cos_sin = checked_cos_sin(turns, x, rows)
    x, rows, width, batch_shape = active_input("x", x, rows, width)
    host.check_whole_heads(capacity(width), cos_sin.size(1))
    spec, kernels = RotarySpec(rows, width), backends.select(x.device, x.dtype)
    if kernels is None:
        return with_batch_shape(operator(spec, x, cos_sin), batch_shape)
    return with_batch_shape(apply(_Rotary, kernels, spec, x, cos_sin), batch_shape)


def checked_cos_sin(cos_sin: Tensor, x: Tensor, rows: SizeLike | None) -> Tensor:
    check_device("turns", cos_sin, x.device)
    if cos_sin.dtype != torch.float32 or cos_sin.requires_grad:
        raise TypeError(f"turns must be float32 and require no gradient, but are {cos_sin.dtype}")
    if cos_sin.shape[:-1] != x.shape[:-1] or not cos_sin.dim() or cos_sin.size(-1) % 2:
        shapes = f"turns is {list(cos_sin.shape)}, but x is {list(x.shape)}"
        raise ValueError(f"{shapes}: each row needs as many sines as cosines")
    return active_input("turns", cos_sin, rows, None)[0]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, kernels: Kernels, spec: RotarySpec, x: Tensor, cos_sin: Tensor
    ) -> Tensor:
        kernels.rotary(spec, x, cos_sin, out := empty_like(x))
        keep(ctx, kernels, spec)
        ctx.save_for_backward(cos_sin)
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, spec), (cos_sin,) = ctx.call, ctx.saved_tensors
        kernels.rotary(spec._replace(backwards=True), grad, cos_sin, x_grad := empty_like(grad))
        return None, None, x_grad, None


_Inputs = tuple[Tensor, Tensor]  # x and cos_sin


class _Operator(Operator[RotarySpec, _Inputs]):
    def reference(self, spec: RotarySpec, inputs: _Inputs) -> Tensor:
        return reference.rotary(spec, *inputs)

    def forward(
        self, kernels: Kernels, spec: RotarySpec, wanted: Flags, inputs: _Inputs
    ) -> Tensors:
        kernels.rotary(spec, inputs[0], inputs[1], out := empty_like(inputs[0]))
        return [out]

    def backward(
        self, kernels: Kernels, spec: RotarySpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        return self.forward(kernels, spec._replace(backwards=True), (), (grad, inputs[1]))


operator = _Operator("rotary", "Tensor x, Tensor turns", RotarySpec)
