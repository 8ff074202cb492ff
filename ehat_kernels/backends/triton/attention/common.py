"""What both attention kernels share: their passes, and which rows a program may touch."""

import triton
import triton.language as tl

FORWARD, QUERY_GRAD, KEY_VALUE_GRADS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# Both describe a sequence by the tuple
#   (queries, keys, first row in the batch, key mask or 0, reach back, reach ahead)


@triton.jit
def extent(offsets: tl.tensor, number: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """A sequence's first row and its length, clamped to the rows that exist."""
    if offsets is not None:
        first = tl.minimum(tl.maximum(tl.load(offsets + number), 0), rows).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(offsets + number + 1), first), rows).to(tl.int32)
    else:
        first, end = rows * 0, rows
    return first.to(tl.int64), end - first


@triton.jit
def span(
    first: tl.tensor, last: tl.tensor, before: tl.tensor, after: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """[first - before, last + after) within [0, end), in an order that cannot overflow."""
    return first - tl.minimum(before, first), last + tl.minimum(after, end - last)


@triton.jit
def are_real(
    sequence: tl.tuple, keys: tl.tensor, end: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """Whether keys lie before `end`, and the sequence's key mask shows them."""
    real = keys < end
    if MASKED:
        real &= tl.load(sequence[3] + keys, real, other=0) != 0
    return real
