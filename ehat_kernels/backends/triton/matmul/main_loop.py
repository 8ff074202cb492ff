"""The main loop and the epilogue that the linear kernels share."""

import triton
import triton.language as tl

from ..common import aligned, operand

# Which dimension of an operand [line][depth] has a stride of 1.
DEPTH, LINES, NEITHER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    chosen = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        if index == i:
            chosen = pointers[i]
    return chosen


@triton.jit
def _known(view: tl.tuple, depth: tl.tensor, UNIT: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """An operand's strides and bounds, in a form from which the compiler sees their alignment."""
    _, line_stride, depth_stride, _, lines = view
    if UNIT == DEPTH:
        known = aligned(line_stride, ALIGN), 1, lines, aligned(depth, ALIGN)
    elif UNIT == LINES:
        known = 1, aligned(depth_stride, ALIGN), aligned(lines, ALIGN), depth
    else:
        known = line_stride, depth_stride, lines, depth
    return known


@triton.jit
def _loop(
    sums: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    depth: tl.tensor,
    A_UNIT: tl.constexpr,
    B_UNIT: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    a_line, a_step, a_lines, a_depth = _known(a, depth, A_UNIT, ALIGN)
    b_line, b_step, b_lines, b_depth = _known(b, depth, B_UNIT, ALIGN)
    rows = a[3] + tl.arange(0, sums.shape[0])[:, None]
    cols = b[3] + tl.arange(0, sums.shape[1])[None, :]
    steps = tl.arange(0, STEP)
    a_offsets = rows.to(tl.int64) * a_line + steps[None, :].to(tl.int64) * a_step
    b_offsets = cols.to(tl.int64) * b_line + steps[:, None].to(tl.int64) * b_step
    a_pointers, b_pointers = a[0] + a_offsets, b[0] + b_offsets
    for start in range(0, depth, STEP):
        left = tl.load(a_pointers, (rows < a_lines) & (steps[None, :] < a_depth - start), other=0.0)
        right = tl.load(
            b_pointers, (cols < b_lines) & (steps[:, None] < b_depth - start), other=0.0
        )
        sums = tl.dot(
            operand(left, left.dtype), operand(right, left.dtype), sums, input_precision=PRECISION
        )
        a_pointers += STEP * a_step
        b_pointers += STEP * b_step
    return sums


@triton.jit
def product(
    sums: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    depth: tl.tensor,
    sizes: tl.tensor,
    A_UNIT: tl.constexpr,
    B_UNIT: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """sums + a @ b.T for one tile. An operand is (pointer, line stride, depth stride, the tile's
    first line, lines). `sizes` is the bitwise or of all that ALIGN is known to divide.

    16-bit loads are twice as wide when 8 divides those too. Choosing here, not at compile time,
    gives each subnet its widest loads from one compiled kernel and one graph.
    """
    if ALIGN == 4 and tl.float32 != a[0].dtype.element_ty:
        # One of the two loops is empty. Under if and else, each would get its own shared memory.
        wide = tl.where(sizes & 7 == 0, depth, 0)
        sums = _loop(sums, a, b, wide, A_UNIT, B_UNIT, 8, PRECISION, STEP)
        depth -= wide
    return _loop(sums, a, b, depth, A_UNIT, B_UNIT, ALIGN, PRECISION, STEP)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation and its derivative."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * gate, gate + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        linear, cubic = 1.5957691216057308, 0.07135481627260025 * x * x
        u = x * (linear + cubic)
        small = tl.exp(-tl.abs(u))
        larger = 1 / (1 + small)
        gate = tl.where(u < 0, small * larger, larger)
        value, slope = x * gate, gate + x * larger * small * larger * (linear + 3 * cubic)
    elif ACTIVATION == "silu":
        small = tl.exp(-tl.abs(x))
        larger = 1 / (1 + small)
        gate = tl.where(x < 0, small * larger, larger)
        value, slope = x * gate, gate + x * larger * small * larger
    else:
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    return value, slope
