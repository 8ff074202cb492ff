"""Launches the three products of a sliced linear layer.

An eager step waits for these functions, so they read each tensor's properties once, and leave all
that repeats to `matmul_plan`'s cache.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...interface import LinearSpec
from ..launch import alignment, alike, ceil_div, dot_precision, size_args
from ..tiles import GRAIN, matmul_plan
from .kernels import (
    BIAS_COLUMNS,
    linear_forward_kernel,
    linear_input_grad_kernel,
    linear_parameter_grads_kernel,
    linear_sum_parts_kernel,
)
from .main_loop import DEPTH, LINES, NEITHER

_DEPTH, _LINES, _NEITHER = DEPTH.value, LINES.value, NEITHER.value
_SUM_ROWS, _SUM_COLS = 32, 64


def _sizes(spec: LinearSpec, strides: int) -> tuple[Sequence[int], int]:
    """The kernels' last six arguments, and what divides the widths and the or-ed `strides`."""
    m, k, n, _, _, _ = spec
    if type(m) is int and type(n) is int and type(k) is int:
        return (m, 0, n, 0, k, 0), 1 if (n | k | strides) & 3 else 4
    return size_args(m, n, k), alignment(n, k, strides)


def _layout(line_stride: int, depth_stride: int) -> tuple[int, int]:
    """Which stride of a weight is 1, and the other one."""
    if depth_stride == 1:
        return _DEPTH, line_stride
    return (_LINES, depth_stride) if line_stride == 1 else (_NEITHER, 1)


def _suit_descriptors(matrices: Sequence[Tensor], stride: int, length: int) -> bool:
    """Whether these 16-bit matrices' lines start at multiples of 16 bytes, and do not overlap."""
    if stride % 8 or not 0 < length <= stride:
        return False
    addresses = 0
    for matrix in matrices:
        addresses |= matrix.data_ptr()
    return addresses != 0 and addresses % 16 == 0


def linear_forward(
    spec: LinearSpec,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    slope: Tensor | None,
) -> None:
    count, weight, bias = len(weights), weights[0], biases[0]
    if count > 1 and not (alike(weights) and alike(biases)):
        for weight, bias, out in zip(weights, biases, outs, strict=True):
            linear_forward(spec, x, [weight], [bias], [out], slope)
        return
    x_stride, x_step = x.stride()
    if x_step != 1:
        x = x.contiguous()
        x_stride = x.stride(0)
    (n_stride, k_stride), device, dtype = weight.stride(), x.device, spec.dtype
    unit, weight_stride = _layout(n_stride, k_stride)
    (m, m_at, n, n_at, k, k_at), align = _sizes(spec, x_stride | weight_stride)
    plan, described = matmul_plan(
        "forward", -(-m // GRAIN), *weight.shape, count, dtype, dot_precision(dtype), device
    )
    if (
        described is not None
        and _suit_descriptors((x,), x_stride, k)
        and _suit_descriptors(weights, weight_stride, k if unit == _DEPTH else n)
    ):
        plan = described
    linear_forward_kernel(
        plan.programs(m, n) * count,
        device,
        x, tuple(weights), None if bias is None else tuple(biases), tuple(outs), slope,
        x_stride, n_stride, k_stride, 0 if bias is None else bias.stride()[0],
        m, m_at, n, n_at, k, k_at,
        ACTIVATION=spec.activation, UNIT=unit, ALIGN=align,
        **plan.options,
    )  # fmt: skip


def linear_input_grad(
    spec: LinearSpec,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    x_grad: Tensor,
    slope: Tensor | None,
    addend: Tensor | None,
) -> None:
    if len(weights) > 1 and not alike(weights):
        for grad, weight in zip(grads, weights, strict=True):
            linear_input_grad(spec, [grad], [weight], x_grad, slope, addend)
            addend = x_grad.clone()
        return
    weight, grads = weights[0], tuple(map(Tensor.contiguous, grads))
    (n_stride, k_stride), device, dtype = weight.stride(), x_grad.device, spec.dtype
    unit, weight_stride = _layout(k_stride, n_stride)
    (m, m_at, n, n_at, k, k_at), align = _sizes(spec, weight_stride)
    plan, described = matmul_plan(
        "input gradient", -(-m // GRAIN), *weight.shape, 1, dtype, dot_precision(dtype), device
    )
    if (
        described is not None
        and _suit_descriptors(grads, n, n)
        and _suit_descriptors(weights, weight_stride, n if unit == _DEPTH else k)
    ):
        plan = described
    linear_input_grad_kernel(
        plan.programs(m, k),
        device,
        grads, tuple(weights), x_grad, slope, addend,
        n_stride, k_stride,
        m, m_at, n, n_at, k, k_at,
        UNIT=unit, ALIGN=align,
        **plan.options,
    )  # fmt: skip


def linear_parameter_grads(
    spec: LinearSpec,
    grads: Sequence[Tensor],
    x: Tensor,
    weight_grads: Sequence[Tensor],
    bias_grads: Sequence[Tensor | None],
    add_to_weights: bool = False,
) -> None:
    """The biases' gradients are written whole, also with `add_to_weights`."""
    count, weight_grad, bias_grad = len(grads), weight_grads[0], bias_grads[0]
    if count > 1 and not (alike(weight_grads) and alike(bias_grads)):
        for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
            linear_parameter_grads(spec, [grad], x, [weight_grad], [bias_grad], add_to_weights)
        return
    x_stride, x_step = x.stride()
    if x_step != 1:
        x = x.contiguous()
        x_stride = x.stride(0)
    grads, device, dtype = tuple(map(Tensor.contiguous, grads)), x.device, spec.dtype
    (height, width), strides = weight_grad.shape, weight_grad.stride()
    is_transposed = add_to_weights and strides[1] != 1
    stride, bias_length = strides[is_transposed], 0 if bias_grad is None else bias_grad.numel()
    (m, m_at, n, n_at, k, k_at), align = _sizes(spec, x_stride | width | stride)
    plan, described = matmul_plan(
        "weight gradient", -(-m // GRAIN), height, width, count, dtype, dot_precision(dtype), device
    )
    if (
        described is not None
        and _suit_descriptors(grads, n, n)
        and _suit_descriptors((x,), x_stride, k)
    ):
        plan = described
    splits, parts = plan.splits, None
    if splits > 1:
        shape = count, splits, n, k + BIAS_COLUMNS.value
        parts = torch.empty(shape, dtype=torch.float32, device=device)
    weight_grads, biases = tuple(weight_grads), None if bias_grad is None else tuple(bias_grads)
    linear_parameter_grads_kernel(
        (plan.programs(height, width) + ceil_div(bias_length, plan.rows)) * count * splits,
        device,
        grads, x, weight_grads, biases, parts,
        x_stride, stride, height, width, bias_length, splits,
        m, m_at, n, n_at, k, k_at,
        ADD=add_to_weights, TRANSPOSED=is_transposed, ALIGN=align,
        **plan.options,
    )  # fmt: skip
    if parts is not None:
        tiles = ceil_div(height, _SUM_ROWS) * ceil_div(width, _SUM_COLS)
        linear_sum_parts_kernel(
            (tiles + ceil_div(bias_length, _SUM_ROWS)) * count,
            device,
            weight_grads, biases, parts,
            stride, height, width, bias_length, splits,
            n, n_at, k, k_at,
            ADD=add_to_weights, TRANSPOSED=is_transposed, ALIGN=align,
            ROWS=_SUM_ROWS, COLS=_SUM_COLS,
        )  # fmt: skip
