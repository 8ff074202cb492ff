"""LayerNorm over the leading channels, fused with dropout and the residual; and RMSNorm."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.interface import Kernels, NormSpec
from ..memory import empty_like, grad_buffer
from ..size import SizeLike, capacity
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import (
    active_input,
    check_device,
    check_dims,
    check_size,
    compute_dtype,
    with_batch_shape,
)
from .base.registering import Flags, Kept, Operator, Tensors
from .dropout import draw

MAX_WIDTH = 2**15  # a GPU holds a row in registers


class AddNorm(NamedTuple):
    """Ends a sublayer `f` as `layer_norm(x + dropout(f(x)))`, inside the same autograd node."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float = 1e-5
    dropout: float | Tensor = 0.0


@traceable
def sliced_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    dropout: float | Tensor = 0.0,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """The norm of `dropout(x) + residual` over `x.size(-1)` channels, or the first `width`."""
    return _norm(x, residual, AddNorm(weight, bias, eps, dropout), width, rows)


@traceable
def sliced_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    full_width: int | None = None,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """`F.rms_norm` over `x.size(-1)` channels, or the first `width`.

    With `full_width` the result is scaled by the root of `full_width / width`. It is then what the
    wide norm would give, had the channels that were cut been zero.
    """
    return _norm(
        x, None, AddNorm(weight, None, eps), width, rows, is_rms=True, full_width=full_width
    )


def _norm(
    x: Tensor,
    residual: Tensor | None,
    norm: AddNorm,
    width: SizeLike | None,
    rows: SizeLike | None,
    is_rms: bool = False,
    full_width: int | None = None,
) -> Tensor:
    weight, bias = norm[:2]
    if weight is not None and weight.dtype == torch.float32 and x.element_size() == 2:
        # Like torch's, a norm may stay in fp32 among 16-bit layers.
        compute_dtype({"x": x, "residual": residual})
        compute_dtype({"weight": weight, "bias": bias})
        check_device("weight", weight, x.device)
    else:
        compute_dtype({"x": x, "residual": residual, "weight": weight, "bias": bias})
    dtype = x.dtype
    if residual is not None:
        if residual.shape != x.shape:
            raise ValueError(f"residual is {list(residual.shape)}, but x is {list(x.shape)}")
        dtype = torch.promote_types(dtype, residual.dtype)
        residual = active_input("residual", residual, rows, width)[0]
    x, rows, width, batch_shape = active_input("x", x, rows, width)
    spec = make_spec(norm, rows, width, dtype, x.device, is_rms, full_width)
    kernels = backends.select(x.device, x.dtype)
    if kernels is None:
        out = operator(spec, x, residual, weight, bias)
    elif torch.is_grad_enabled():
        out = apply(_LayerNorm, kernels, spec, x, residual, weight, bias)
    else:
        out, _ = forward_pass(kernels, spec, x, residual, weight, bias, for_backward=False)
    return with_batch_shape(out, batch_shape)


def make_spec(
    norm: AddNorm,
    rows: SizeLike,
    width: SizeLike,
    dtype: torch.dtype,
    device: torch.device,
    is_rms: bool = False,
    full_width: int | None = None,
) -> NormSpec:
    check_size("width", width, MAX_WIDTH, "LayerNorm", device, least=1)
    for name, parameter in ("the norm's weight", norm.weight), ("the norm's bias", norm.bias):
        if parameter is not None:
            check_dims(name, parameter, 1)
            check_size("width", width, parameter.size(0), name, device)
    if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)  # as autocast treats F.layer_norm there
    spec = NormSpec(rows, width, float(norm.eps), draw(norm.dropout, device), dtype, is_rms)
    if not is_rms or full_width is None:
        return spec
    full = check_size("full_width", full_width, MAX_WIDTH, "RMSNorm", device, least=1)
    return spec._replace(full_width=capacity(full))


def forward_pass(
    kernels: Kernels,
    spec: NormSpec,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the sum that was normalised if a backward pass will need it."""
    out = empty_like(x, spec.dtype)
    is_sum = residual is not None or spec.dropout is not None
    total = empty_like(out) if for_backward and is_sum else None
    kernels.layer_norm_forward(spec, x, residual, weight, bias, total, out)
    return out, x if total is None else total


def backward_pass(
    kernels: Kernels,
    spec: NormSpec,
    grad: Tensor,
    total: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, the residual, the weight and the bias."""
    residual_grad = None if residual_dtype is None else empty_like(total, residual_dtype)
    input_grads = empty_like(total, x_dtype), residual_grad
    parameter_grads = grad_buffer(weight), grad_buffer(bias)
    kernels.layer_norm_backward(spec, grad, total, weight, input_grads, parameter_grads)
    return *input_grads, *parameter_grads


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        kernels: Kernels,
        spec: NormSpec,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        out, total = forward_pass(kernels, spec, x, residual, weight, bias, for_backward=True)
        keep(ctx, kernels, spec, x.dtype, None if residual is None else residual.dtype)
        ctx.save_for_backward(total, weight, bias)
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec, *dtypes = ctx.call
        total, weight, bias = ctx.saved_tensors
        return None, None, *backward_pass(kernels, spec, grad, total, weight, bias, *dtypes)


_Inputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class _Operator(Operator[NormSpec, _Inputs]):
    def reference(self, spec: NormSpec, inputs: _Inputs) -> Tensor:
        return reference.layer_norm(spec, *inputs)

    def forward(self, kernels: Kernels, spec: NormSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        x, residual, weight, bias = inputs
        out, total = forward_pass(kernels, spec, x, residual, weight, bias, any(wanted))
        return out, None if total is x else total

    def fake(self, spec: NormSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        out = inputs[0].new_empty(inputs[0].shape, dtype=spec.dtype)
        is_sum = inputs[1] is not None or spec.dropout is not None
        return out, torch.empty_like(out) if any(wanted) and is_sum else None

    def backward(
        self, kernels: Kernels, spec: NormSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        x, residual, weight, bias = inputs
        dtypes = x.dtype, None if residual is None else residual.dtype
        return backward_pass(kernels, spec, grad, kept[0] if kept else x, weight, bias, *dtypes)


operator = _Operator("norm", "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias", NormSpec)
