"""The three products of a sliced linear layer. Up to three weights share a launch.
All operands are in the product's dtype, as `twins.py` leaves them.

`m`, `n` and `k` are the capacities of the rows, the output features and the input features.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..interface import LinearSpec
from .common import active, aligned, load, store
from .launch import Kernel, alignment, alike, ceil_div, dot_precision, size_args, unit_stride
from .matmul import DEPTH, LINES, NEITHER, activate, pick, product
from .tiles import matmul_options


@Kernel
def linear_forward_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    slope: tl.tensor,
    x_stride: tl.int64,
    weight_n_stride: tl.int64,
    weight_k_stride: tl.int64,
    bias_stride: tl.int64,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    k: tl.int32,
    k_at: tl.int64,
    ACTIVATION: tl.constexpr,
    UNIT: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows, cols, depth = active(m, m_at), active(n, n_at), active(k, k_at)
    # Tiles are numbered over the active block, so the programs with nothing to do come last.
    across = tl.maximum(tl.cdiv(cols, COLS), 1)
    tile, which = tl.program_id(0) // len(weights), tl.program_id(0) % len(weights)
    if tile >= tl.cdiv(rows, ROWS) * across:
        return
    row, col = tile // across * ROWS, tile % across * COLS
    sizes = depth | cols | x_stride | (weight_n_stride if UNIT == DEPTH else weight_k_stride)
    a = (x, x_stride, 1, row, rows)
    b = (pick(weights, which), weight_n_stride, weight_k_stride, col, cols)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    sums = product(sums, a, b, depth, sizes, DEPTH, UNIT, ALIGN, PRECISION, STEP)

    i, j = row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    offsets = i.to(tl.int64) * aligned(n, ALIGN) + j
    inside = (i < rows) & (j < aligned(cols, ALIGN))
    if biases is not None:
        sums += load(pick(biases, which) + j.to(tl.int64) * bias_stride, j < cols)
    if ACTIVATION is not None:
        sums, slopes = activate(sums, ACTIVATION)
        if slope is not None:
            store(slope + offsets, slopes, inside)
    store(pick(outs, which) + offsets, sums, inside)


@Kernel
def linear_input_grad_kernel(
    grads: tl.tuple,
    weights: tl.tuple,
    x_grad: tl.tensor,
    slope: tl.tensor,
    addend: tl.tensor,
    weight_n_stride: tl.int64,
    weight_k_stride: tl.int64,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    k: tl.int32,
    k_at: tl.int64,
    UNIT: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows, cols, depth = active(m, m_at), active(k, k_at), active(n, n_at)
    across = tl.maximum(tl.cdiv(cols, COLS), 1)
    tile = tl.program_id(0)
    if tile >= tl.cdiv(rows, ROWS) * across:
        return
    row, col = tile // across * ROWS, tile % across * COLS
    sizes = depth | cols | n | (weight_k_stride if UNIT == DEPTH else weight_n_stride)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for which in range(len(weights)):
        a = (pick(grads, which), n, 1, row, rows)
        b = (pick(weights, which), weight_k_stride, weight_n_stride, col, cols)
        sums = product(sums, a, b, depth, sizes, DEPTH, UNIT, ALIGN, PRECISION, STEP)

    i, j = row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    offsets = i.to(tl.int64) * aligned(k, ALIGN) + j
    inside = (i < rows) & (j < aligned(cols, ALIGN))
    if slope is not None:
        sums *= load(slope + offsets, inside)
    if addend is not None:
        sums += load(addend + offsets, inside)
    store(x_grad + offsets, sums, inside)


@Kernel
def linear_parameter_grads_kernel(
    grads: tl.tuple,
    x: tl.tensor,
    weight_grads: tl.tuple,
    bias_grads: tl.tuple,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    height: tl.int32,
    width: tl.int32,
    bias_length: tl.int32,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    k: tl.int32,
    k_at: tl.int64,
    ADD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Tiles cover the whole super weight. The programs before them sum the bias's gradient."""
    rows, cols, depth = active(n, n_at), active(k, k_at), active(m, m_at)
    which = tl.program_id(0) % len(grads)
    tile = tl.program_id(0) // len(grads) - tl.cdiv(bias_length, ROWS)
    grad = pick(grads, which)
    if tile < 0:
        if bias_grads is not None:
            first = (-tile - 1) * ROWS
            features = first + tl.arange(0, ROWS)
            totals = tl.zeros((STEP, ROWS), tl.float32)
            for start in range(0, tl.where(first < rows, depth, 0), STEP):
                steps = start + tl.arange(0, STEP)[:, None]
                pointers = grad + steps.to(tl.int64) * aligned(n, ALIGN) + features[None, :]
                totals += load(
                    pointers, (steps < depth) & (features < aligned(rows, ALIGN))[None, :]
                )
            store(pick(bias_grads, which) + features, tl.sum(totals, 0), features < bias_length)
        return

    across = tl.cdiv(width, COLS)
    row, col = tile // across * ROWS, tile % across * COLS
    depth = tl.where((row < rows) & (col < cols), depth, 0)
    a, b = (grad, 1, n, row, rows), (x, 1, x_stride, col, cols)
    sizes = rows | cols | n | x_stride
    sums = tl.zeros((ROWS, COLS), tl.float32)
    sums = product(sums, a, b, depth, sizes, LINES, LINES, ALIGN, PRECISION, STEP)

    i, j = row + tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    stride = aligned(grad_stride, ALIGN).to(tl.int64)
    targets = pick(weight_grads, which) + (j * stride + i if TRANSPOSED else i * stride + j)
    inside = (i < aligned(rows, ALIGN)) & (j < aligned(cols, ALIGN))
    if ADD:
        store(targets, sums + load(targets, inside), inside)
    else:
        store(targets, tl.where(inside, sums, 0.0), (i < height) & (j < aligned(width, ALIGN)))


def _layout(line_stride: int, depth_stride: int) -> tuple[int, int]:
    """Which stride of a weight is 1, and the other one."""
    if depth_stride == 1:
        return DEPTH.value, line_stride
    return (LINES.value, depth_stride) if line_stride == 1 else (NEITHER.value, 1)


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
    x, (m, n), device, strides = unit_stride(x), outs[0].shape, x.device, weight.stride()
    x_stride, (unit, other_stride) = x.stride()[0], _layout(*strides)
    rows, cols, options = matmul_options(
        "forward", (m, weight.shape[0], count), spec.dtype, dot_precision(spec.dtype), device
    )
    linear_forward_kernel(
        ceil_div(m, rows) * ceil_div(n, cols) * count,
        device,
        *(x, tuple(weights), None if bias is None else tuple(biases), tuple(outs), slope),
        *(x_stride, *strides, 0 if bias is None else bias.stride()[0]),
        *size_args(spec.rows, spec.out_features, spec.in_features),
        ACTIVATION=spec.activation,
        UNIT=unit,
        ALIGN=alignment(spec.out_features, spec.in_features, x_stride | other_stride),
        **options,
    )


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
    (m, k), device, strides = x_grad.shape, x_grad.device, weights[0].stride()
    (unit, other_stride), whole = _layout(strides[1], strides[0]), (m, weights[0].shape[1], 1)
    rows, cols, options = matmul_options(
        "input gradient", whole, spec.dtype, dot_precision(spec.dtype), device
    )
    linear_input_grad_kernel(
        ceil_div(m, rows) * ceil_div(k, cols),
        device,
        *(tuple(map(Tensor.contiguous, grads)), tuple(weights), x_grad, slope, addend, *strides),
        *size_args(spec.rows, spec.out_features, spec.in_features),
        UNIT=unit,
        ALIGN=alignment(spec.out_features, spec.in_features, other_stride),
        **options,
    )


def linear_parameter_grads(
    spec: LinearSpec,
    grads: Sequence[Tensor],
    x: Tensor,
    weight_grads: Sequence[Tensor],
    bias_grads: Sequence[Tensor | None],
    add_to_weights: bool = False,
) -> None:
    count, bias_grad = len(grads), bias_grads[0]
    if count > 1 and not (alike(weight_grads) and alike(bias_grads)):
        for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
            linear_parameter_grads(spec, [grad], x, [weight_grad], [bias_grad], add_to_weights)
        return
    x, (height, width), strides = unit_stride(x), weight_grads[0].shape, weight_grads[0].stride()
    bias_length, device = 0 if bias_grad is None else bias_grad.numel(), x.device
    rows, cols, options = matmul_options(
        "weight gradient", (height, width, count), spec.dtype, dot_precision(spec.dtype), device
    )
    is_transposed = add_to_weights and strides[1] != 1
    x_stride, stride = x.stride()[0], strides[is_transposed]
    linear_parameter_grads_kernel(
        (ceil_div(height, rows) * ceil_div(width, cols) + ceil_div(bias_length, rows)) * count,
        device,
        *(tuple(map(Tensor.contiguous, grads)), x, tuple(weight_grads)),
        None if bias_grad is None else tuple(bias_grads),
        *(x_stride, stride, height, width, bias_length),
        *size_args(spec.rows, spec.out_features, spec.in_features),
        ADD=add_to_weights,
        TRANSPOSED=is_transposed,
        ALIGN=alignment(spec.out_features, spec.in_features, x_stride | width | stride),
        **options,
    )
