"""Runs a plan on any back end's kernels, as one node of autograd that is checked once."""

from typing import cast

import torch
from torch import Tensor

from .. import backends
from ..dtypes import DTYPE_CODES
from ..ops.base.autograd import Context, apply, keep, opaque_backward
from ..ops.base.weight_buffers import cast_copies
from ..ops.dropout import draw_each
from . import taped
from .passes import Backward, Forward
from .recording import Launch
from .schedule import PLAIN_TENSORS, Schedule, schedule_of


def run(launch: Launch, x: Tensor) -> Tensor | None:
    """None if the steps must run one by one, which also names a tensor that does not fit."""
    schedule, device, is_packed = schedule_of(launch.plan), x.device, x.dim() != 3
    if type(x) not in PLAIN_TENSORS or not schedule.is_plain or x.dtype not in DTYPE_CODES:
        return None
    kind = device.type
    is_mixed = kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_mixed else x.dtype
    if torch.jit.is_tracing() or (kernels := backends.select(device, dtype)) is None:
        return None
    values = launch.values(x if is_packed else x.flatten(0, 1))
    learned = [values[place] for place in schedule.learned]
    needs_grad = tuple([x.requires_grad for x in learned]) if torch.is_grad_enabled() else ()
    forward = Forward(kernels, values, dtype, is_mixed, for_backward=True in needs_grad)
    if forward.for_backward and not is_packed:
        return None
    if forward.for_backward and kernels.has_tapes and kind != "meta":
        out = taped.run(schedule, forward, learned, needs_grad)
        if out is not None:
            return out
    if not schedule.fits(values, is_mixed):
        return None

    forward.dropouts = iter(draw_each([values[place] for place in schedule.rates], device))
    if forward.for_backward:
        return cast(Tensor, apply(_Node, (schedule, forward), *learned))
    with torch.no_grad():
        _cast_weights(schedule, forward)
        schedule.forward(forward)
    out = values[schedule.result]
    return out if is_packed else out.unflatten(0, x.shape[:2])


def _cast_weights(schedule: Schedule, run: Forward) -> None:
    """For training, all at once. Without gradients, a kernel may read them as they are."""
    if run.kernels.is_for_gpu:
        places = schedule.weights
        if run.kernels.casts_biases:
            places = places + schedule.biases
        wholes = [run.values[place] for place in places]
        run.use_cast_copies(places, cast_copies(wholes, run.dtype, casts_missing=run.for_backward))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, launch: tuple[Schedule, Forward], *learned: Tensor) -> Tensor:
        schedule, run = launch
        _cast_weights(schedule, run)
        calls, saved = schedule.forward(run)
        keep(ctx, schedule, run.kernels, calls, *[run.values[place] for place in schedule.fixed])
        ctx.save_for_backward(*saved)
        return cast(Tensor, run.values[schedule.result])

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        schedule, kernels, calls = ctx.call[:3]
        needs_grad, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        return None, *schedule.backward(Backward(kernels), calls, saved, grad, needs_grad)
