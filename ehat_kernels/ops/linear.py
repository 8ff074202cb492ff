"""Linear layers on the leading block of a super weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.interface import ACTIVATIONS, Kernels, LinearSpec
from ..memory import empty, empty_like, grad_buffer
from ..size import SizeLike, capacity
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import (
    MAX_SIZE,
    active_input,
    check_dims,
    check_size,
    compute_dtype,
    needs_grad,
    with_batch_shape,
)
from .base.registering import Flags, Kept, Operator, Tensors
from .base.weight_buffers import cast_copies, running_sums


@traceable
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


@traceable
def sliced_qkv(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    out_features: SizeLike | None = None,
    *,
    in_features: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> tuple[Tensor, ...]:
    """`sliced_linear` of one input with three weights, or the key's and value's, in one call."""
    biases = check_counts(weights, biases, 2 if len(weights) == 2 else 3)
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
    labels = ("",) if len(weights) == 1 else ("query ", "key ", "value ")[-len(weights) :]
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
        outs = [operator(spec, x, *pair) for pair in zip(weights, biases, strict=True)]
    elif torch.is_grad_enabled():
        outs = apply(_Linear, kernels, spec, x, *weights, *biases)
    else:
        outs, _, _ = forward_pass(kernels, spec, x, weights, biases)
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
) -> tuple[list[Tensor], Tensor | None, Sequence[Tensor]]:
    """The outputs, the activation's slope if a backward pass will need it, and the operands: `x`
    and the weights as the kernels read them."""
    kernels = kernels.for_product(spec, for_backward)
    if kernels.is_for_gpu:
        weights = cast_copies(weights, spec.dtype, casts_missing=False)
    operands = kernels.linear_operands(spec, x, weights, for_backward)
    outs = [empty((x.shape[0], capacity(spec.out_features)), spec.dtype, x.device)]
    outs += map(empty_like, outs * (len(weights) - 1))
    slope = empty_like(outs[0]) if for_backward and spec.activation else None
    kernels.linear_forward(spec, operands[0], operands[1:], biases, outs, slope)
    return outs, slope, operands


def grad_dtype(x: Tensor) -> torch.dtype | None:
    """All that backward must know of an input, which so need not be saved beside its cast copy."""
    return x.dtype if x.requires_grad else None


def backward_pass(
    kernels: Kernels,
    spec: LinearSpec,
    grads: Sequence[Tensor],
    operands: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    x_grad_dtype: torch.dtype | None,
    *,
    slope: Tensor | None = None,
    addend: Tensor | None = None,
) -> tuple[Tensor | None, Sequence[Tensor | None], Sequence[Tensor | None]]:
    """The gradients of x (through `slope`, or plus `addend`), the weights and the biases."""
    kernels, x, x_grad = kernels.for_product(spec, True), operands[0], None
    if x_grad_dtype is not None:
        x_grad = empty_like(x, x_grad_dtype)
        kernels.linear_input_grad(spec, grads, operands[1:], x_grad, slope, addend)
    if not needs_grad(*weights, *biases):
        return x_grad, [None] * len(weights), [None] * len(biases)
    bias_grads = [*map(grad_buffer, biases)]
    if kernels.is_for_gpu and (sums := running_sums(weights)):
        kernels.linear_parameter_grads(spec, grads, x, sums, bias_grads, add_to_weights=True)
        return x_grad, [None] * len(weights), bias_grads
    weight_grads = [kernels.empty_weight_grad(weight, weight.dtype) for weight in weights]
    kernels.linear_parameter_grads(spec, grads, x, weight_grads, bias_grads)
    return x_grad, weight_grads, bias_grads


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, kernels: Kernels, spec: LinearSpec, x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        outs, slope, operands = forward_pass(kernels, spec, x, weights, biases, for_backward=True)
        keep(ctx, kernels, spec, grad_dtype(x))
        ctx.save_for_backward(slope, *parameters, *operands)
        return tuple(outs)

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, spec, x_grad_dtype), count = ctx.call, len(grads)
        slope, *saved = ctx.saved_tensors
        weights, biases, operands = saved[:count], saved[count : 2 * count], saved[2 * count :]
        if slope is not None:
            grads = (kernels.for_product(spec, True).through_activation(spec, grads[0], slope),)
        x_grad, weight_grads, bias_grads = backward_pass(
            kernels, spec, grads, operands, weights, biases, x_grad_dtype
        )
        return None, None, x_grad, *weight_grads, *bias_grads


_Inputs = tuple[Tensor, Tensor, Tensor | None]


class _Operator(Operator[LinearSpec, _Inputs]):
    def reference(self, spec: LinearSpec, inputs: _Inputs) -> Tensor:
        return reference.linear(spec, *inputs)

    def forward(
        self, kernels: Kernels, spec: LinearSpec, wanted: Flags, inputs: _Inputs
    ) -> Tensors:
        x, weight, bias = inputs
        outs, slope, _ = forward_pass(kernels, spec, x, [weight], [bias], any(wanted))
        return *outs, slope

    def fake(self, spec: LinearSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        out = inputs[0].new_empty(inputs[0].size(0), capacity(spec.out_features), dtype=spec.dtype)
        return out, torch.empty_like(out) if any(wanted) and spec.activation else None

    def backward(
        self, kernels: Kernels, spec: LinearSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        (x, weight, bias), kernels = inputs, kernels.for_product(spec, True)
        grad = kernels.through_activation(spec, grad, kept[0]) if kept else grad
        operands = kernels.linear_operands(spec, x, [weight], True)
        x_grad, weight_grads, bias_grads = backward_pass(
            kernels, spec, [grad], operands, [weight], [bias], grad_dtype(x)
        )
        return x_grad, *weight_grads, *bias_grads


operator = _Operator("linear", "Tensor x, Tensor weight, Tensor? bias", LinearSpec)
