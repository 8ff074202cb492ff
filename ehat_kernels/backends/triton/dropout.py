"""Dropout by a counter-based hash of (seed, stream, row, column), as in csrc/cpu/dropout.h."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Dropout
from .common import fetch, load, scalar, store
from .launch import Kernel, ceil_div, dropout_args


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def mask_key(
    rate: tl.tensor, rate_at: tl.tensor, seed: tl.tensor, counter_at: tl.tensor, stream: tl.tensor
) -> tl.tuple:
    """What `factors` needs to know of a mask."""
    rate = scalar(rate, rate_at)
    seed += fetch(counter_at, tl.int64, 0)
    high = (seed >> 32).to(tl.uint32) + tl.cast(stream, tl.uint32) * 0x9E3779B9
    keep_scale = tl.where(rate < 1, 1 / tl.maximum(1 - rate, 1e-30), 0.0)
    return seed.to(tl.uint32), high, (rate * 16777216.0).to(tl.int32), keep_scale


@triton.jit
def later_stream(key: tl.tuple, steps: tl.tensor) -> tl.tuple:
    low, high, threshold, keep_scale = key
    return low, high + tl.cast(steps, tl.uint32) * 0x9E3779B9, threshold, keep_scale


@triton.jit
def factors(key: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """0 where an element is dropped, 1 / (1 - rate) where it is kept."""
    low, high, threshold, keep_scale = key
    row_keys = _mix(_mix(rows.to(tl.uint32) + low) ^ high)
    bits = _mix(row_keys ^ cols.to(tl.uint32) * 0x9E3779B9)
    return tl.where((bits >> 8).to(tl.int32) >= threshold, keep_scale, 0.0)


@Kernel
def dropout_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_stride: tl.int64,
    col_stride: tl.int64,
    width: tl.int32,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    values = load(x + row * row_stride + cols.to(tl.int64) * col_stride, cols < width)
    values *= factors(mask_key(rate, rate_at, seed, counter_at, 0), row, cols)
    store(out + row * width + cols, values, cols < width)


def dropout(dropout: Dropout, x: Tensor, out: Tensor) -> None:
    (rows, width), block = x.shape, 1024
    arguments = x, out, *x.stride(), width, *dropout_args(dropout)
    dropout_kernel(rows * ceil_div(width, block), x.device, *arguments, BLOCK=block)
