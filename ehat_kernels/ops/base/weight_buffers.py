"""Buffers that whoever makes the updates lends to a weight, for the passes of one update.

Each is laid out like its weight, so a view of the weight finds its part by the same strides.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class WeightBuffers(NamedTuple):
    """The buffers lent to one weight. A GPU's kernels add its gradient to `grad_sum` instead of
    handing it to autograd. Products read the 16-bit `cast_copy` instead of casting the weight."""

    grad_sum: Tensor | None
    cast_copy: Tensor | None


# By the id of a weight that its lender keeps alive. A backward pass reads it in another thread.
_lent: dict[int, WeightBuffers] = {}


@contextmanager
def lending(buffers: Mapping[int, WeightBuffers]) -> Iterator[None]:
    """Lends buffers to contiguous weights, by their ids. Both passes must run in the block."""
    _lent.update(buffers)
    try:
        yield
    finally:
        for key in buffers:
            del _lent[key]


def _part(weight: Tensor, which: int) -> Tensor | None:
    owner = weight if id(weight) in _lent else weight._base
    if owner is None or (buffers := _lent.get(id(owner))) is None:
        return None
    if (whole := buffers[which]) is None or owner is weight:
        return whole
    start = whole.storage_offset() + weight.storage_offset() - owner.storage_offset()
    return whole.as_strided(weight.shape, weight.stride(), start)


def running_sums(weights: Sequence[Tensor]) -> list[Tensor] | None:
    """Where to add these weights' gradients, if all of them have such a place."""
    if not _lent:
        return None
    sums = [part for weight in weights if (part := _part(weight, 0)) is not None]
    return sums if len(sums) == len(weights) else None


def _lent_copy(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    copy = _part(weight, 1)
    return copy if copy is not None and copy.dtype == dtype else None


def lent_parts(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor | None]:
    """For each weight in turn, its gradient's sum and its 16-bit copy."""
    if not _lent:
        return [None] * (2 * len(weights))
    return [part for weight in weights for part in (_part(weight, 0), _lent_copy(weight, dtype))]


def cast_copies(weights: Sequence[Tensor], dtype: torch.dtype, casts_missing: bool) -> list[Tensor]:
    """Each weight's lent copy. Those without one stay as they are, or are cast in one launch."""
    copies, new, sources = [], [], []
    for weight in weights:
        if not _lent or (copy := _lent_copy(weight, dtype)) is None:
            copy = weight
            if casts_missing and weight.dtype != dtype:
                new.append(copy := torch.empty_like(weight, dtype=dtype))
                sources.append(weight)
        copies.append(copy)
    if new:
        torch._foreach_copy_(new, sources)
    return copies
