"""Allocates the ops' outputs."""

import torch
from torch import Tensor


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor, whatever the strides of `x`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def grad_buffer(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else empty_like(parameter)
