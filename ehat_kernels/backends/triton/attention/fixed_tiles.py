"""The tiles of scores that a block of rows visits: which they are, their loads and their masks.

In an interior tile every row sees every column, so nothing is masked. Edge tiles lie at a window's
start, on the causal diagonal, at the sequence's end, and from the first masked key on.
"""

import triton
import triton.language as tl

from ..common import operand, store
from .common import span

# The fixed-head kernel's files share these tuples:
#   a matrix: (pointer to the head's first element in this sequence, row stride, channels)
#   channels: (their numbers as one row, which of them are not padding)
#   a walk:   (first column, end, edge tiles before the interior, interior tiles)

_SCAN = tl.constexpr(1024)  # entries of the key mask that are searched at once
_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _widened(n: tl.tensor) -> tl.tensor:
    """A count in 64 bits. Without a sign, the product of two takes one instruction."""
    return tl.cast(n, tl.uint32).to(tl.int64)


@triton.jit
def _pointers(matrix: tl.tuple, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    pointer, stride, channels = matrix
    within = tl.arange(0, ROWS)[:, None] * stride + channels[0]
    return pointer + _widened(first) * _widened(stride) + within


@triton.jit
def read(matrix: tl.tuple, first: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Rows that are not real read as zeros, since a weight of zero would not cancel a NaN."""
    inside = real[:, None] & matrix[2][1]
    values = tl.load(_pointers(matrix, first, real.shape[0]), inside, other=0.0)
    return operand(values, values.dtype)


@triton.jit
def write(matrix: tl.tuple, first: tl.tensor, real: tl.tensor, values: tl.tensor) -> None:
    store(_pointers(matrix, first, real.shape[0]), values, real[:, None] & matrix[2][1])


@triton.jit
def _first_hidden(key_mask: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The first key from `first` on that the mask hides, or else `end`."""
    found = end
    for start in range(first, end, _SCAN):
        keys = start + tl.arange(0, _SCAN)
        shown = tl.load(key_mask + keys, keys < end, other=1) != 0
        found = tl.minimum(found, tl.min(tl.where(shown, end, keys)))
    return found


@triton.jit
def plan_walk(
    position: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    columns: tl.tensor,
    key_mask: tl.tensor,
    MASKED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The walk of a block whose first row stands at the column `position`. Each row sees so many
    columns `before` and `after` its place."""
    first, end = span(position, position + ROWS, before, after, columns)
    shared_first, shared_end = span(position + ROWS - 1, position + 1, before, after, columns)
    leading = tl.cdiv(shared_first - first, STEP)
    shared_first = first + leading * STEP
    if MASKED:  # a graph always has a mask, which seldom hides a key
        shared_end = _first_hidden(key_mask, shared_first, shared_end)
    interior = (tl.maximum(shared_end, shared_first) - shared_first) // STEP
    return first, tl.maximum(end, first), leading, interior


@triton.jit
def tile_count(walk: tl.tuple, EDGE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    first, end, _, interior = walk
    return tl.cdiv(end - first, STEP) - interior if EDGE else interior


@triton.jit
def tile_start(
    walk: tl.tuple, tile: tl.tensor, EDGE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The edge tiles on both sides of the interior are numbered together, and share one loop."""
    first, _, leading, interior = walk
    skipped = tl.where(tile < leading, 0, interior) if EDGE else leading
    return first + (tile + skipped) * STEP


@triton.jit
def real_columns(
    walk: tl.tuple, first: tl.tensor, EDGE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    return tl.arange(0, STEP) < walk[1] - first if EDGE else tl.full((STEP,), True, tl.int1)


@triton.jit
def _shown_keys(
    key_mask: tl.tensor, key: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """A tile's part of the key mask. Each warp gathers it into words of 32 bits with one load
    apiece, where each thread would otherwise load a byte for all of its rows and columns."""
    lanes, cols, words = tl.arange(0, 32), tl.arange(0, STEP), tl.zeros((STEP,), tl.int32)
    pointers = key_mask + lanes + _widened(key)
    for word in tl.static_range(STEP // 32):
        shown = tl.load(pointers + 32 * word, lanes + 32 * word < end - key, other=0) != 0
        words = tl.where(cols >> 5 == word, tl.sum(tl.where(shown, 1 << lanes, 0)), words)
    return words & (1 << (cols & 31)) != 0


@triton.jit
def real_keys(
    sequence: tl.tuple,
    walk: tl.tuple,
    key: tl.tensor,
    EDGE: tl.constexpr,
    MASKED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if EDGE and MASKED:
        real = _shown_keys(sequence[3], key, walk[1], STEP)
    else:
        real = real_columns(walk, key, EDGE, STEP)
    return real


@triton.jit
def _is_before(end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Whether a tile's columns lie before each row's `end`. A thread's columns differ only in
    their upper bits, so these become constants and take no registers."""
    cols = tl.arange(0, STEP)[None, :]
    return (cols & -8) < end[:, None] - (cols & 7)


@triton.jit
def visible_keys(
    sequence: tl.tuple,
    queries: tl.tensor,
    key: tl.tensor,
    real: tl.tensor,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> tl.tensor:
    """[query][key]. One comparison for each score covers the end, the diagonal and the mask."""
    STEP: tl.constexpr = real.shape[0]
    query_count, key_count, _, _, back, ahead = sequence
    positions = queries + (key_count - query_count)  # the last query stands at the last key
    first, end = span(positions, positions + 1, back, ahead, key_count)
    if MASKED:
        visible = tl.where(real, tl.arange(0, STEP), _NOWHERE)[None, :] < (end - key)[:, None]
    else:
        visible = _is_before(end - key, STEP)
    if WINDOWED:
        visible &= ~_is_before(first - key, STEP)
    return visible


@triton.jit
def queries_in_reach(
    sequence: tl.tuple,
    keys: tl.tensor,
    query: tl.tensor,
    WINDOWED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[key][query], by distance alone. It may include queries after the last."""
    query_count, key_count, _, _, back, ahead = sequence
    positions = keys - (key_count - query_count)
    first, end = span(positions, positions + 1, ahead, back, query_count)
    in_reach = ~_is_before(first - query, STEP)
    if WINDOWED:
        in_reach &= _is_before(end - query, STEP)
    return in_reach
