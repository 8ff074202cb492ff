"""Trains a layer by replaying the tapes of its Triton launches, without their launchers.

A tape serves the launches of one plan that agree in their sizes, and in their tensors' shapes,
strides and dtypes. Only the rows may differ: the tape is made for a capacity a little above them,
and its kernels read their number on the device, where the offsets end.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import reduce
from operator import attrgetter, or_
from typing import Any, cast

import torch
from torch import Tensor

from ..backends import host
from ..ops.base.autograd import Context, apply, opaque_backward
from ..ops.base.weight_buffers import lent_parts
from ..ops.dropout import draw_each
from .passes import Forward
from .schedule import Schedule
from .taping import Tapes, capacity_for, operands_of, record

WARM_UP_CALLS = 3  # before a tape is made, which takes as long as several launches without one
_MOST_KEYS = 8192
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")

_UNSEEN: Any = object()

_tapes: dict[Hashable, Tapes | None] = {}
_call_counts = Counter[Hashable]()


def run(
    schedule: Schedule, forward: Forward, learned: list[Tensor], needs_grad: tuple[bool, ...]
) -> Tensor | None:
    """None where there is no tape. Sums follow the capacity, so deterministic mode takes none.
    Nor does checkpointing, whose two forward passes must save the same tensors."""
    operands, values, dtype = operands_of(schedule), forward.values, forward.dtype
    if not operands.suits or host.must_repeat_exactly() or host.has_saved_tensor_hooks():
        return None
    precision = torch.backends.cuda.matmul.fp32_precision if dtype == torch.float32 else None
    key: list[object] = [schedule, forward.kernels, dtype, precision, forward.is_mixed, needs_grad]
    key += [values[place] for place in operands.numbers]
    tensors = []
    for rows_at, offsets_at in operands.offsets_of.items():
        if (rows := values[rows_at]) != (offsets := values[offsets_at]).rows or not rows:
            return None
        key += capacity_for(rows), len(offsets.lengths)
        tensors.append(offsets.values)
    for place, rows_at in operands.rows_of.items():
        if (shape := (x := values[place]).shape)[0] != values[rows_at] or not x.is_contiguous():
            return None
        key += shape[1:], x.dtype, x.device
        tensors.append(x)
    lent = lent_parts([values[place] for place in schedule.weights], dtype)
    whole = [values[place] for place in operands.whole] + [x for x in lent if x is not None]
    for fact in _SHAPE, _DTYPE, Tensor.stride, Tensor.get_device:
        key += map(fact, whole)
    key += [x is None for x in lent]

    tapes = _tapes.get(frozen := tuple(key), _UNSEEN)
    if tapes is _UNSEEN:
        tapes = _recorded_when_warm(frozen, lambda: record(schedule, forward, lent, needs_grad))
    tensors += whole
    numbers = [*map(Tensor.data_ptr, tensors)]
    if tapes is None or not tapes.may_run() or not _are_aligned(numbers):
        return None
    numbers += [x.seed for x in draw_each([values[i] for i in schedule.rates], forward.device)]
    launch = tapes, tensors, numbers, values[operands.result_rows]
    return cast(Tensor, apply(_Node, launch, *learned))


def _are_aligned(addresses: list[int]) -> bool:
    """As the placeholders were, for which the kernels have been compiled."""
    return reduce(or_, addresses) % 16 == 0 and 0 not in addresses


def _recorded_when_warm(key: Hashable, make: Callable[[], Tapes | None]) -> Tapes | None:
    if len(_call_counts) >= _MOST_KEYS:
        _call_counts.clear()
        _tapes.clear()
    _call_counts[key] += 1
    if _call_counts[key] >= WARM_UP_CALLS:
        _tapes[key] = make()
    return _tapes.get(key)


def _bytes(count: int, device: torch.device) -> Tensor:
    return torch.empty(size=(count,), dtype=torch.uint8, device=device)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, launch: tuple[Tapes, list[Tensor], list[int], int], x: Tensor, *_: Tensor
    ) -> Tensor:
        (tapes, tensors, numbers, rows), device = launch, x.device
        kept, scratch = _bytes(tapes.kept_bytes, device), _bytes(tapes.scratch_bytes[0], device)
        out = torch.empty(size=(rows, tapes.result[0]), dtype=tapes.result[1], device=device)
        tapes.forward([*numbers, kept.data_ptr(), scratch.data_ptr(), out.data_ptr()], device)
        # Other layers add to the lent buffers meanwhile, so autograd must not watch those.
        ctx.call, ctx.versions = (tapes, numbers, tensors[tapes.first_lent :], x.shape[0]), []
        ctx.save_for_backward(kept, *[tensors[number] for number in tapes.saved])
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        tapes: Tapes = ctx.call[0]
        numbers, device, (kept, *saved) = ctx.call[1].copy(), grad.device, ctx.saved_tensors
        if not grad.is_contiguous() or grad.data_ptr() % 16:
            grad = grad.clone(memory_format=torch.contiguous_format)
        for number, x, layout in zip(tapes.saved, saved, tapes.saved_layouts, strict=True):
            numbers[number] = x.data_ptr()
            if (layout and (x.shape, x.stride(), x.dtype) != layout) or not _are_aligned(
                [numbers[number]]
            ):
                raise ValueError("a layer's tensor has changed since the forward pass")
        scratch = _bytes(tapes.scratch_bytes[1], device)
        grads = [
            like and torch.empty(size=like[0], dtype=like[1], device=device) for like in tapes.grads
        ]
        numbers += kept.data_ptr(), scratch.data_ptr(), grad.data_ptr()
        tapes.backward(numbers + [0 if x is None else x.data_ptr() for x in grads], device)
        return None, None if grads[0] is None else grads[0][: ctx.call[3]], *grads[1:]
