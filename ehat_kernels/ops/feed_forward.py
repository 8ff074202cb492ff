"""A transformer's feed-forward sublayer, as one autograd node."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import Kernels, LinearSpec
from ..size import SizeLike
from . import linear
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import active_input, compute_dtype, with_batch_shape
from .layer_norm import AddNorm
from .sublayer import OutputProjection, norm_parameters


@traceable
def sliced_feed_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    ffn_size: SizeLike | None = None,
    *,
    activation: str | None = "gelu",
    add_norm: AddNorm | None = None,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """Two sliced linears, out to `ffn_size` with an activation and back to the width of `x`."""
    biases = linear.check_counts(weights, biases, 2)
    norm = norm_parameters(add_norm)
    named = linear.named_parameters(("first ", "second "), weights, biases)
    dtype = compute_dtype({"x": x, **named, **norm})
    x, rows, width, batch_shape = active_input("x", x, rows, width)
    outer = "width", width
    ffn_size = linear.check_block("first ", weights[0], biases[0], ("ffn_size", ffn_size), outer)
    linear.check_block("second ", weights[1], biases[1], outer, ("ffn_size", ffn_size))

    expand = LinearSpec(rows, width, ffn_size, dtype, linear.check_activation(activation))
    output = OutputProjection.of(
        LinearSpec(rows, ffn_size, width, dtype, None, activation), add_norm, x
    )
    output_parameters = [weights[1], biases[1], *norm.values()]
    kernels = backends.select(x.device, dtype)
    if kernels is None:
        out = output.composed(
            x, linear.operator(expand, x, weights[0], biases[0]), output_parameters
        )
    else:
        call = kernels, expand, output, torch.is_grad_enabled()
        out = apply(_FeedForward, call, x, weights[0], biases[0], *output_parameters)
    return with_batch_shape(out, batch_shape)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[Kernels, LinearSpec, OutputProjection, bool],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *output_parameters: Tensor,
    ) -> Tensor:
        kernels, expand, output, for_backward = call
        (inner,), slope, operands = linear.forward_pass(
            kernels, expand, x, [weight], [bias], for_backward
        )
        out, output_saved = output.forward(kernels, x, inner, output_parameters, for_backward)
        keep(ctx, kernels, expand, output, linear.grad_dtype(x))
        ctx.save_for_backward(slope, weight, bias, *operands, *output_saved, *output_parameters)
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, expand, output, x_grad_dtype = ctx.call
        slope, weight, bias, *saved = ctx.saved_tensors
        operands, output_saved, output_parameters = saved[:2], saved[2:5], saved[5:]
        inner_grad, residual_grad, output_grads = output.backward(
            kernels, grad, output_saved, output_parameters, x_grad_dtype, slope
        )
        x_grad, weight_grads, bias_grads = linear.backward_pass(
            kernels,
            expand,
            [inner_grad],
            operands,
            [weight],
            [bias],
            x_grad_dtype,
            addend=residual_grad,
        )
        return None, x_grad, *weight_grads, *bias_grads, *output_grads
