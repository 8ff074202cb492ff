"""Linear layers on the leading block of a super weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.interface import ACTIVATIONS, Kernels, LinearSpec
from ..size import SizeLike, capacity
from .checks import (
    MAX_SIZE,
    active_input,
    check_dims,
    check_size,
    compute_dtype,
    needs_grad,
    with_batch_shape,
)
from .memory import empty, empty_like, grad_buffer
from .recording import opaque, opaque_backward


@opaque
def sliced_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    out_features: SizeLike | None = None,
    *,
    activation: str | None = None,
    in_features: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """`activation(F.linear(x, weight[:out_features, :x.size(-1)], bias[:out_features]))`.

    `activation` is "gelu", "gelu_tanh", "relu" or None. `rows` and `in_features` select the
    leading block of `x`; `rows` needs a 2-D input.
    """
    return _linear(x, [weight], [bias], out_features, activation, in_features, rows)[0]


@opaque
def sliced_qkv(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    out_features: SizeLike | None = None,
    *,
    in_features: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> tuple[Tensor, ...]:
    """`sliced_linear` of one input with three weights, in one call."""
    biases = check_counts(weights, biases, 3)
    return _linear(x, weights, biases, out_features, None, in_features, rows)


def _linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_features: SizeLike | None,
    activation: str | None,
    in_features: SizeLike | None,
    rows: SizeLike | None,
) -> tuple[Tensor, ...]:
    labels = ("",) if len(weights) == 1 else ("query ", "key ", "value ")
    dtype = compute_dtype({"x": x, **named_parameters(labels, weights, biases)})
    x, rows, in_features, batch_shape = active_input("x", x, rows, in_features, "in_features")
    for label, weight, bias in zip(labels, weights, biases, strict=True):
        out_features = check_block(
            label, weight, bias, ("out_features", out_features), ("in_features", in_features)
        )
    assert out_features is not None
    spec = LinearSpec(rows, in_features, out_features, dtype, check_activation(activation))
    kernels = backends.select(x.device, dtype)
    if kernels is None:
        outs = [reference.linear(spec, x, *pair) for pair in zip(weights, biases, strict=True)]
    elif torch.is_grad_enabled():
        outs = _Linear.apply(kernels, spec, x, *weights, *biases)
    else:
        outs, _ = forward_pass(kernels, spec, x, weights, biases)
    return tuple(with_batch_shape(out, batch_shape) for out in outs)


def check_counts(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None, count: int
) -> Sequence[Tensor | None]:
    biases = (None,) * count if biases is None else biases
    if len(weights) != count or len(biases) != count:
        raise ValueError(
            f"expected {count} weights and {count} biases, not {len(weights)} and {len(biases)}"
        )
    return biases


def named_parameters(
    labels: Sequence[str], weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> dict[str, Tensor | None]:
    named: dict[str, Tensor | None] = {}
    for label, weight, bias in zip(labels, weights, biases, strict=True):
        named[label + "weight"], named[label + "bias"] = weight, bias
    return named


def check_block(
    label: str,
    weight: Tensor,
    bias: Tensor | None,
    rows: tuple[str, SizeLike | None],
    cols: tuple[str, SizeLike],
) -> SizeLike:
    """Checks that two named sizes fit a weight and its bias, and returns the first."""
    shape, outs, ins = weight.shape, rows[1], cols[1]
    # The usual case builds no messages: for one sentence, the checks rival the matmul.
    if (
        type(outs) is int
        and type(ins) is int
        and len(shape) == 2
        and 0 <= outs <= shape[0] <= MAX_SIZE
        and 0 <= ins <= shape[1] <= MAX_SIZE
        and (bias is None or bias.shape == shape[:1])
    ):
        return outs
    check_dims(label + "weight", weight, 2)
    device, (height, width) = weight.device, weight.shape
    check_size(*cols, width, f"the {label}weight", device)
    out_features = check_size(*rows, height, f"the {label}weight", device)
    if bias is not None:
        check_dims(label + "bias", bias, 1)
        check_size(rows[0], out_features, bias.size(0), f"the {label}bias", device)
    return out_features


def check_activation(activation: str | None) -> str | None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    return activation


def forward_pass(
    kernels: Kernels,
    spec: LinearSpec,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    for_backward: bool = False,
) -> tuple[list[Tensor], Tensor | None]:
    """The outputs, and the activation's derivative if a backward pass will need it."""
    shape = x.size(0), capacity(spec.out_features)
    outs = [empty(shape, spec.dtype, x.device) for _ in weights]
    slope = empty_like(outs[0]) if for_backward and spec.activation else None
    kernels.linear_forward(spec, x, weights, biases, outs, slope)
    return outs, slope


def backward_pass(
    kernels: Kernels,
    spec: LinearSpec,
    grads: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    for_input: bool = True,
    multiplier: Tensor | None = None,
    addend: Tensor | None = None,
) -> tuple[Tensor | None, Sequence[Tensor | None], Sequence[Tensor | None]]:
    """The gradients of x (times `multiplier`, plus `addend`), the weights and the biases."""
    x_grad = None
    if for_input:
        x_grad = empty_like(x)
        kernels.linear_input_grad(spec, grads, weights, x_grad, multiplier, addend)
    if not needs_grad(*weights, *biases):
        return x_grad, [None] * len(weights), [None] * len(biases)
    weight_grads = [empty_like(weight) for weight in weights]
    bias_grads = [grad_buffer(bias) for bias in biases]
    kernels.linear_parameter_grads(spec, grads, x, weight_grads, bias_grads)
    return x_grad, weight_grads, bias_grads


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, spec: LinearSpec, x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        outs, slope = forward_pass(kernels, spec, x, parameters[:count], parameters[count:], True)
        ctx.call = kernels, spec
        ctx.save_for_backward(x, slope, *parameters)
        return tuple(outs)

    @staticmethod
    @opaque_backward
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec = ctx.call
        x, slope, *parameters = ctx.saved_tensors
        if slope is not None:
            grads = (grads[0] * slope,)
        weights, biases = parameters[: len(grads)], parameters[len(grads) :]
        x_grad, weight_grads, bias_grads = backward_pass(
            kernels, spec, grads, x, weights, biases, for_input=x.requires_grad
        )
        return None, None, x_grad, *weight_grads, *bias_grads
