"""Device functions that the kernels share."""

import triton
import triton.language as tl

from .launch import INTERPRETED

# The interpreter does bf16 arithmetic on raw bits, and truncates where it should round.
EMULATE_BF16 = tl.constexpr(INTERPRETED)


@triton.jit
def fetch(address: tl.tensor, DTYPE: tl.constexpr, default: tl.tensor) -> tl.tensor:
    """The scalar at an address, or the default if that is 0."""
    pointer = address.to(tl.int64).to(tl.pointer_type(DTYPE))
    return tl.load(pointer, address != 0, other=default)


@triton.jit
def active(size: tl.tensor, size_at: tl.tensor) -> tl.tensor:
    """A size in use. One from device memory is clamped to its capacity."""
    return tl.minimum(tl.maximum(fetch(size_at, tl.int32, size), 0), size)


@triton.jit
def scalar(value: tl.tensor, value_at: tl.tensor) -> tl.tensor:
    return fetch(value_at, tl.float32, value)


@triton.jit
def aligned(n: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`n`, now known to the compiler as a multiple of ALIGN, which lets it load whole vectors."""
    return n // ALIGN * ALIGN


@triton.jit
def operand(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` rounded to DTYPE, ready for `tl.dot`."""
    if EMULATE_BF16 and tl.bfloat16 == DTYPE:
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
