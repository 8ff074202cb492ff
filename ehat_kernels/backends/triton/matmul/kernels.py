"""The kernels of a sliced linear layer's three products. Up to three weights share a launch.
All operands are in the product's dtype, as `cast.py` leaves them.

`m`, `n` and `k` are the capacities of the rows, the output features and the input features.

A weight's gradient over many tokens uses split-K, whose parts a second kernel sums.

With DESCRIPTORS, the operands are loaded through tensor descriptors. Making those takes time, so a
program of the forward pass or the input's gradient then stays for several tiles. That loop is not
flattened with the inner one, which would spill registers at 128 × 256.
"""

import triton
import triton.language as tl

from ..common import active, aligned, load, store
from ..launch import Kernel
from .descriptors import corner, describe, described_product
from .main_loop import DEPTH, LINES, activate, pick, product

# A part of a split gradient is [n][k + BIAS_COLUMNS]. The bias's takes the first of those columns,
# and the others keep the rows aligned.
BIAS_COLUMNS = tl.constexpr(8)


@triton.jit
def _places(
    sums: tl.tensor, row: tl.tensor, col: tl.tensor, block: tl.tuple, ALIGN: tl.constexpr
) -> tl.tuple:
    """A tile's offsets in a matrix, and which of them are active. `block` is the matrix's active
    rows and columns, and its stride."""
    rows, cols, stride = block
    i, j = row + tl.arange(0, sums.shape[0])[:, None], col + tl.arange(0, sums.shape[1])[None, :]
    return i.to(tl.int64) * aligned(stride, ALIGN) + j, (i < rows) & (j < aligned(cols, ALIGN))


@triton.jit
def _store_output(
    sums: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    block: tl.tuple,
    out: tl.tensor,
    slope: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    offsets, inside = _places(sums, row, col, block, ALIGN)
    if bias is not None:
        j = col + tl.arange(0, sums.shape[1])[None, :]
        sums += load(bias + j.to(tl.int64) * bias_stride, j < block[1])
    if ACTIVATION is not None:
        sums, slopes = activate(sums, ACTIVATION)
        if slope is not None:
            store(slope + offsets, slopes, inside)
    store(out + offsets, sums, inside)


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
    DESCRIPTORS: tl.constexpr,
) -> None:
    rows, cols, depth = active(m, m_at), active(n, n_at), active(k, k_at)
    # Tiles are numbered over the active block, so the programs with nothing to do come last.
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS)
    first, which = tl.program_id(0) // len(weights), tl.program_id(0) % len(weights)
    if first >= down * across:
        return
    row, col = first // across * ROWS, first % across * COLS
    a = (x, x_stride, 1, row, rows)
    b = (pick(weights, which), weight_n_stride, weight_k_stride, col, cols)
    block, out = (rows, cols, n), pick(outs, which)
    bias = None if biases is None else pick(biases, which)
    zeros = tl.zeros((ROWS, COLS), tl.float32)
    if DESCRIPTORS:
        left, right = describe(a, depth, DEPTH, ROWS, STEP), describe(b, depth, UNIT, COLS, STEP)
        programs = tl.num_programs(0) // len(weights)
        for tile in range(first, down * across, programs):
            row, col = corner(tile, down, across, ROWS, COLS)
            sums = described_product(zeros, left, right, row, col, depth, DEPTH, UNIT, STEP)
            _store_output(sums, row, col, block, out, slope, bias, bias_stride, ACTIVATION, ALIGN)
    else:
        sizes = depth | cols | x_stride | (weight_n_stride if UNIT == DEPTH else weight_k_stride)
        sums = product(zeros, a, b, depth, sizes, DEPTH, UNIT, ALIGN, PRECISION, STEP)
        _store_output(sums, row, col, block, out, slope, bias, bias_stride, ACTIVATION, ALIGN)


@triton.jit
def _store_input_grad(
    sums: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    block: tl.tuple,
    x_grad: tl.tensor,
    slope: tl.tensor,
    addend: tl.tensor,
    ALIGN: tl.constexpr,
) -> None:
    offsets, inside = _places(sums, row, col, block, ALIGN)
    if slope is not None:
        sums *= load(slope + offsets, inside)
    if addend is not None:
        sums += load(addend + offsets, inside)
    store(x_grad + offsets, sums, inside)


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
    DESCRIPTORS: tl.constexpr,
) -> None:
    rows, cols, depth = active(m, m_at), active(k, k_at), active(n, n_at)
    down, across, first = tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS), tl.program_id(0)
    if first >= down * across:
        return
    row, col, block = first // across * ROWS, first % across * COLS, (rows, cols, k)
    if DESCRIPTORS:
        lefts = [describe((grad, n, 1, row, rows), depth, DEPTH, ROWS, STEP) for grad in grads]
        views = [(weight, weight_k_stride, weight_n_stride, col, cols) for weight in weights]
        rights = [describe(view, depth, UNIT, COLS, STEP) for view in views]
        for tile in range(first, down * across, tl.num_programs(0)):
            row, col = corner(tile, down, across, ROWS, COLS)
            sums = tl.zeros((ROWS, COLS), tl.float32)
            for i in tl.static_range(len(weights)):
                sums = described_product(
                    sums, lefts[i], rights[i], row, col, depth, DEPTH, UNIT, STEP
                )
            _store_input_grad(sums, row, col, block, x_grad, slope, addend, ALIGN)
    else:
        sizes = depth | cols | n | (weight_k_stride if UNIT == DEPTH else weight_n_stride)
        sums = tl.zeros((ROWS, COLS), tl.float32)
        for which in range(len(weights)):
            a = (pick(grads, which), n, 1, row, rows)
            b = (pick(weights, which), weight_k_stride, weight_n_stride, col, cols)
            sums = product(sums, a, b, depth, sizes, DEPTH, UNIT, ALIGN, PRECISION, STEP)
        _store_input_grad(sums, row, col, block, x_grad, slope, addend, ALIGN)


@triton.jit
def _store_weight_grad(
    sums: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    block: tl.tuple,
    whole: tl.tuple,
    weight_grad: tl.tensor,
    ADD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Adds to the active block, or else fills the `whole` height and width."""
    rows, cols, stride = block
    i, j = row + tl.arange(0, sums.shape[0])[:, None], col + tl.arange(0, sums.shape[1])[None, :]
    stride = aligned(stride, ALIGN).to(tl.int64)
    targets = weight_grad + (j * stride + i if TRANSPOSED else i * stride + j)
    inside = (i < aligned(rows, ALIGN)) & (j < aligned(cols, ALIGN))
    if ADD:
        store(targets, sums + load(targets, inside), inside)
    else:
        store(targets, tl.where(inside, sums, 0.0), (i < whole[0]) & (j < aligned(whole[1], ALIGN)))


@Kernel
def linear_parameter_grads_kernel(
    grads: tl.tuple,
    x: tl.tensor,
    weight_grads: tl.tuple,
    bias_grads: tl.tuple,
    parts: tl.tensor,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    height: tl.int32,
    width: tl.int32,
    bias_length: tl.int32,
    splits: tl.int32,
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
    DESCRIPTORS: tl.constexpr,
) -> None:
    """Tiles cover the whole super weight. The programs before them sum the bias's gradient.

    With `parts`, each of those has `splits` programs, which share out the tokens and leave their
    sums there, for `linear_sum_parts_kernel`.
    """
    rows, cols, depth = active(n, n_at), active(k, k_at), active(m, m_at)
    which, tile = tl.program_id(0) % len(grads), tl.program_id(0) // len(grads)
    grad, part_stride = pick(grads, which), aligned(k, ALIGN) + BIAS_COLUMNS
    if parts is not None:
        split, tile = tile % splits, tile // splits
        parts += (which * splits + split).to(tl.int64) * n * part_stride
        share = tl.cdiv(depth, splits * STEP) * STEP
        skipped = (split * share).to(tl.int64)
        depth = tl.minimum(tl.maximum(depth - split * share, 0), share)
        grad += skipped * n
        x += skipped * x_stride
    tile -= tl.cdiv(bias_length, ROWS)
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
            total = tl.sum(totals, 0)
            if parts is None:
                store(pick(bias_grads, which) + features, total, features < bias_length)
            else:
                store(parts + features.to(tl.int64) * part_stride + k, total, features < rows)
        return

    across = tl.cdiv(width, COLS)
    row, col = tile // across * ROWS, tile % across * COLS
    is_active = (row < rows) & (col < cols)
    if ADD or parts is not None:  # noqa: SIM102, since Triton decides this one as it compiles
        if not is_active:
            return
    depth = tl.where(is_active, depth, 0)
    a, b = (grad, 1, n, row, rows), (x, 1, x_stride, col, cols)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    if DESCRIPTORS:
        left, right = describe(a, depth, LINES, ROWS, STEP), describe(b, depth, LINES, COLS, STEP)
        sums = described_product(sums, left, right, row, col, depth, LINES, LINES, STEP)
    else:
        sizes = rows | cols | n | x_stride
        sums = product(sums, a, b, depth, sizes, LINES, LINES, ALIGN, PRECISION, STEP)
    if parts is None:
        block, target = (rows, cols, grad_stride), pick(weight_grads, which)
        _store_weight_grad(sums, row, col, block, (height, width), target, ADD, TRANSPOSED, ALIGN)
    else:
        offsets, inside = _places(sums, row, col, (rows, cols, part_stride), ALIGN)
        store(parts + offsets, sums, inside)


@Kernel
def linear_sum_parts_kernel(
    weight_grads: tl.tuple,
    bias_grads: tl.tuple,
    parts: tl.tensor,
    grad_stride: tl.int64,
    height: tl.int32,
    width: tl.int32,
    bias_length: tl.int32,
    splits: tl.int32,
    n: tl.int32,
    n_at: tl.int64,
    k: tl.int32,
    k_at: tl.int64,
    ADD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Ends a split gradient. The parts are added in order, so results repeat exactly, which they
    would not if each program had added its own atomically."""
    rows, cols, which = active(n, n_at), active(k, k_at), tl.program_id(0) % len(weight_grads)
    tile = tl.program_id(0) // len(weight_grads) - tl.cdiv(bias_length, ROWS)
    part_stride = aligned(k, ALIGN) + BIAS_COLUMNS
    part_size = n.to(tl.int64) * part_stride
    parts += which * splits * part_size
    if tile < 0:
        if bias_grads is not None:
            features = (-tile - 1) * ROWS + tl.arange(0, ROWS)
            column = parts + features.to(tl.int64) * part_stride + k
            total = tl.zeros((ROWS,), tl.float32)
            for split in range(splits):
                total += load(column + split * part_size, features < rows)
            store(pick(bias_grads, which) + features, total, features < bias_length)
        return

    across = tl.cdiv(width, COLS)
    row, col = tile // across * ROWS, tile % across * COLS
    sums = tl.zeros((ROWS, COLS), tl.float32)
    offsets, inside = _places(sums, row, col, (rows, cols, part_stride), ALIGN)
    for split in range(splits):
        sums += load(parts + split * part_size + offsets, inside)
    block, target = (rows, cols, grad_stride), pick(weight_grads, which)
    _store_weight_grad(sums, row, col, block, (height, width), target, ADD, TRANSPOSED, ALIGN)
