"""Allocates the ops' outputs. Large ones on the CPU come from a pool."""

import math
import os
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from .dtypes import DTYPE_CODES
from .extension import cpu_extension

MIN_POOLED_BYTES = 2**20
_ELEMENTS = {**DTYPE_CODES, torch.uint8: 6}  # as in csrc/cpu/plan.h


class _Pool(Protocol):
    """The allocator of csrc/cpu/pool.h, which keeps freed pages for the next step."""

    def empty(self, shape: tuple[int, ...], element: int, /) -> Tensor | None: ...


@cache
def _pool() -> _Pool | None:
    mebibytes = os.environ.get("EHAT_POOL_MIB") or "2048"
    if not mebibytes.isdecimal():
        raise ValueError(f"EHAT_POOL_MIB must be a whole number, not {mebibytes!r}")
    try:
        return cpu_extension().Pool(min(int(mebibytes), 2**42) << 20) if int(mebibytes) else None
    except (ImportError, MemoryError):  # a small device refuses to reserve more than it has
        return None


def _is_watched() -> bool:
    """Whether somebody counts on torch's allocator, to see all memory or to fill it."""
    return (
        torch.autograd._profiler_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.are_deterministic_algorithms_enabled()
    )


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    is_large = math.prod(shape) * dtype.itemsize >= MIN_POOLED_BYTES
    is_pooled = is_large and device.type == "cpu" and dtype in _ELEMENTS and not _is_watched()
    if is_pooled and (pool := _pool()) and (out := pool.empty(shape, _ELEMENTS[dtype])) is not None:
        return out
    return torch.empty(size=shape, dtype=dtype, device=device)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor, whatever the strides of `x`."""
    if x.nbytes >= MIN_POOLED_BYTES and x.is_cpu:
        return empty(x.shape, dtype or x.dtype, x.device)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def empty_in_same_order(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense matrix that is transposed if `x` is, so that a copy reads and writes in order."""
    row_stride, col_stride = x.stride()
    if row_stride == 1 != col_stride:
        return empty_like(x.t(), dtype).t()
    return empty_like(x, dtype)


def grad_buffer(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else empty_like(parameter)
