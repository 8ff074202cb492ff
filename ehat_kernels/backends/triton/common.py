"""Device functions that the kernels share."""

import triton
import triton.language as tl

from .launch import INTERPRETED

# The interpreter does bf16 arithmetic on raw bits, and truncates where it should round.
EMULATE_BF16 = tl.constexpr(INTERPRETED)


@triton.jit
def active(size: tl.tensor, size_at: tl.tensor) -> tl.tensor:
    """A size in use. One from device memory is clamped to its capacity."""
    if size_at is not None:
        size = tl.minimum(tl.maximum(tl.load(size_at), 0), size)
    return size


@triton.jit
def scalar(value: tl.tensor, value_at: tl.tensor) -> tl.tensor:
    if value_at is not None:
        value = tl.load(value_at)
    return tl.cast(value, tl.float32)


@triton.jit
def aligned(n: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`n`, now known to the compiler as a multiple of ALIGN, which lets it load whole vectors."""
    return n // ALIGN * ALIGN


@triton.jit
def operand(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` rounded to DTYPE, ready for `tl.dot`."""
    if EMULATE_BF16 and DTYPE == tl.bfloat16:
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
        result = tl.where(x == x, nearest_even.to(tl.float32, bitcast=True), x)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    dtype: tl.constexpr = pointers.dtype.element_ty
    tl.store(pointers, operand(values, dtype).to(dtype), mask)
