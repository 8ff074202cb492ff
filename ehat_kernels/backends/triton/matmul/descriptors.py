"""A matmul's main loop through tensor descriptors (TMA), for sm_90 and later.

A descriptor has the active block as its shape and the whole matrix's stride. The copy engine reads
zeros outside that shape, so the loop has no mask, and is the same for every width. Descriptors are
made in the kernel, since only the device knows the sizes.

They only load. The engine stores whole chunks of 16 bytes, which would overrun a width like 540.
"""

import triton
import triton.language as tl

from ..common import operand
from .main_loop import DEPTH

_BAND = tl.constexpr(8)


@triton.jit
def describe(
    view: tl.tuple, depth: tl.tensor, UNIT: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor_descriptor:
    """The descriptor of an operand as `product` takes it, for tiles of TILE lines."""
    pointer, line_stride, depth_stride, _, lines = view
    # A shape may not be empty. Nothing is loaded from an operand that is.
    lines, depth = tl.maximum(lines, 1), tl.maximum(depth, 1)
    if UNIT == DEPTH:
        made = tl.make_tensor_descriptor(pointer, [lines, depth], [line_stride, 1], [TILE, STEP])
    else:
        made = tl.make_tensor_descriptor(pointer, [depth, lines], [depth_stride, 1], [STEP, TILE])
    return made


@triton.jit
def described_product(
    sums: tl.tensor,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    row: tl.tensor,
    col: tl.tensor,
    depth: tl.tensor,
    A_UNIT: tl.constexpr,
    B_UNIT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """sums + a @ b.T for the tile that starts at `row` and `col`."""
    for step in range(tl.cdiv(depth, STEP)):
        start = step * STEP
        left = a.load([row, start]) if A_UNIT == DEPTH else a.load([start, row]).T
        right = b.load([col, start]).T if B_UNIT == DEPTH else b.load([start, col])
        sums = tl.dot(operand(left, left.dtype), operand(right, left.dtype), sums)
    return sums


@triton.jit
def corner(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """A tile's first row and column. Tiles that run together lie in a band of a few rows of tiles,
    so that they share their operands in the L2 cache."""
    i, j = tl.swizzle2d(tile // across, tile % across, down, across, _BAND)
    return i * ROWS, j * COLS
