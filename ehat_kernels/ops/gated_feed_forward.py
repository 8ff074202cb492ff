"""A gated feed-forward sublayer, as one autograd node that keeps two of its four wide tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import ACTIVATIONS, GateSpec, Kernels, LinearSpec, NormSpec
from ..memory import empty_like
from ..size import SizeLike
from . import layer_norm, linear, pre_norm as pre_norms
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import active_input, compute_dtype, with_batch_shape
from .gate import operator as gate_operator
from .pre_norm import PreNorm

_LABELS = ("gate ", "up ", "down ")


@traceable
def sliced_gated_feed_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    ffn_size: SizeLike | None = None,
    *,
    activation: str = "silu",
    pre_norm: PreNorm | None = None,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, with the weights in that order: gate, up and down."""
    biases = linear.check_counts(weights, biases, 3)
    gain, named = pre_norms.gain_of(pre_norm), linear.named_parameters(_LABELS, weights, biases)
    dtype = compute_dtype({"x": x, **named, "the norm's weight": gain})
    if activation not in ACTIVATIONS[1:]:
        raise ValueError(f"activation must be one of {ACTIVATIONS[1:]}, not {activation!r}")
    x, rows, width, batch_shape = active_input("x", x, rows, width)
    outer = "width", width
    for label, weight, bias in zip(_LABELS[:2], weights, biases, strict=False):
        ffn_size = linear.check_block(label, weight, bias, ("ffn_size", ffn_size), outer)
    assert ffn_size is not None
    linear.check_block("down ", weights[2], biases[2], outer, ("ffn_size", ffn_size))

    specs = _Specs(
        pre_norms.make_spec(pre_norm, rows, width, x),
        LinearSpec(rows, width, ffn_size, dtype),
        GateSpec(rows, ffn_size, activation),
        LinearSpec(rows, ffn_size, width, dtype),
        torch.is_grad_enabled(),
    )
    kernels = backends.select(x.device, dtype)
    if kernels is None:
        norm_out = x if specs.norm is None else layer_norm.operator(specs.norm, x, None, gain, None)
        factors = (linear.operator(specs.expand, norm_out, weights[i], biases[i]) for i in (0, 1))
        product = gate_operator(specs.gate, *factors)
        out = linear.operator(specs.reduce, product, weights[2], biases[2])
        out = out if specs.norm is None else x + out
    else:
        out = apply(_GatedFeedForward, kernels, specs, x, gain, *weights, *biases)
    return with_batch_shape(out, batch_shape)


class _Specs(NamedTuple):
    norm: NormSpec | None
    expand: LinearSpec
    gate: GateSpec
    reduce: LinearSpec
    for_backward: bool


class _GatedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        kernels: Kernels,
        specs: _Specs,
        x: Tensor,
        gain: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        weights, biases = parameters[:3], parameters[3:]
        norm_out = pre_norms.normed(kernels, specs.norm, x, gain)
        (gate, up), _, (norm_out, *firsts) = linear.forward_pass(
            kernels, specs.expand, norm_out, weights[:2], biases[:2], specs.for_backward
        )
        kernels.gate(specs.gate, gate, up, product := empty_like(gate), ())
        (out,), _, (_, down) = linear.forward_pass(
            kernels, specs.reduce, product, weights[2:], biases[2:], specs.for_backward
        )
        keep(ctx, kernels, specs, specs.norm.dtype if specs.norm else linear.grad_dtype(x))
        ctx.save_for_backward(
            x if specs.norm else norm_out, gain, gate, up, down, *firsts, *parameters
        )
        return pre_norms.added(out, x) if specs.norm else out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, specs, x_grad_dtype = ctx.call
        x, gain, gate, up, down, *saved = ctx.saved_tensors
        firsts, weights, biases = saved[:2], saved[2:5], saved[5:]
        product, product_grad, *factor_grads = (empty_like(gate) for _ in range(4))
        products, out_grad = kernels.for_product(specs.reduce, True), grad.to(specs.reduce.dtype)
        products.linear_input_grad(specs.reduce, [out_grad], [down], product_grad, None, None)
        kernels.gate(specs.gate, gate, up, product, [product_grad, *factor_grads])
        _, down_grads, down_bias_grads = linear.backward_pass(
            kernels, specs.reduce, [out_grad], [product, down], weights[2:], biases[2:], None
        )
        norm_out, gain_grad = pre_norms.normed(kernels, specs.norm, x, gain), None
        operands = pre_norms.operands_again(kernels, specs.expand, norm_out, firsts)
        x_grad, weight_grads, bias_grads = linear.backward_pass(
            kernels, specs.expand, factor_grads, operands, weights[:2], biases[:2], x_grad_dtype
        )
        if specs.norm and x_grad is not None:
            x_grad, gain_grad = pre_norms.backward_pass(kernels, specs.norm, x_grad, grad, x, gain)
        parameter_grads = *weight_grads, *down_grads, *bias_grads, *down_bias_grads
        return None, None, x_grad, gain_grad, *parameter_grads
