"""Runs a plan on any back end's kernels, as one node of autograd that is checked once."""

from functools import lru_cache
from operator import lt
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.interface import Kernels
from ..dtypes import DTYPE_CODES
from ..ops.checks import MAX_SIZE
from ..ops.dropout import draw_each
from ..ops.layer_norm import MAX_WIDTH
from ..ops.recording import Context, apply, keep, opaque_backward
from ..ops.weight_buffers import twins_of
from ..size import Size, capacity
from .passes import PASSES, Backward, Forward, Kept, Pass
from .recording import INPUT, Launch, Plan

_PLAIN = Tensor, nn.Parameter
# Of a tensor that a user can replace: its place, those of its sizes, and whether it may be fp32.
_Extent = tuple[int, tuple[int, ...], bool]


class _Schedule:
    """What every launch of a plan shares. The lists hold places among its values."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.passes, makers = plan, list[Pass](), dict[int, Pass]()
        for step in plan.steps:
            self.passes.append(PASSES[step.op](step, plan, makers))
            makers |= dict.fromkeys(step.outputs, self.passes[-1])
        last_reader = {place: step for step in plan.steps for place in step.inputs}
        self.dead = [
            [place for place in step.inputs if place in makers and last_reader[place] is step]
            for step in plan.steps
        ]
        self.rates = [step.given.rate for step in self.passes if step.drops]
        self.is_plain = all(kind in _PLAIN for kind in plan.given if issubclass(kind, Tensor))
        self.has_cache = any(step.op == "put" for step in plan.steps)

        self.weights, self.learned = list[int](), list[int]()
        self._extents: list[_Extent] = []
        self._inputs: list[tuple[int, int, int]] = []  # with their rows and widths
        for step in plan.steps:
            self._note(step.op, step.arguments)
        self.fixed = [place for place in plan.given_of(Tensor, Size) if place not in self.learned]
        self.wanted = lru_cache(maxsize=64)(self._wanted)

    def _note(self, op: str, given: Any) -> None:
        plan, extents = self.plan, list[_Extent]()
        if op == "linear":
            self.weights += given.weights
            extents += [(i, (given.out_features, given.in_features), False) for i in given.weights]
            extents += [(i, (given.out_features,), False) for i in given.biases]
            if given.x not in plan.producers:
                self._inputs.append((given.x, given.rows, given.in_features))
        elif op == "norm":
            extents += [(i, (given.width,), True) for i in given.norm[:2]]
            if given.x == INPUT:
                self._inputs.append((INPUT, given.rows, given.width))
        elif op == "head_norm":
            extents.append((given.norm.weight, (), True))
        elif op == "attention" and not plan.is_constant(given.relative_bias):
            self.learned.append(given.relative_bias)
        self._extents += [extent for extent in extents if not plan.is_constant(extent[0])]
        places = [place for place, _, _ in (*self._extents, *self._inputs) if place != INPUT]
        self.learned = [*dict.fromkeys([*self.learned, *places])]

    def fits(self, values: list[Any], is_mixed: bool) -> bool:
        """Whether the kernels would stay inside every tensor, and read it as what it is."""
        device, dtype = values[INPUT].device, values[INPUT].dtype
        for place, rows, width in self._inputs:
            shape, rows = values[place].shape, values[rows]
            wanted = shape[0] if rows is None else capacity(rows), capacity(values[width])
            if shape != wanted or not 0 < shape[0] <= MAX_SIZE or not 0 < shape[1] <= MAX_WIDTH:
                return False
        for place, sizes, may_be_wide in self._extents:
            x, least = values[place], [capacity(values[i]) for i in sizes] or [1]
            if x.device != device or len(shape := x.shape) != len(least):
                return False
            if any(map(lt, shape, least)) or (not x.data_ptr() and not x.is_meta):
                return False
            if x.dtype != dtype and not (
                x.dtype in DTYPE_CODES if is_mixed else may_be_wide and x.dtype == torch.float32
            ):
                return False
        return True

    def _wanted(self, needs_grad: tuple[bool, ...]) -> frozenset[int]:
        """The values that lie between the result and a tensor that needs a gradient."""
        places = zip((INPUT, *self.learned), needs_grad, strict=True)
        wanted = {place for place, is_needed in places if is_needed}
        for step in self.plan.steps:
            wanted.update(step.outputs if wanted & step.inputs else ())
        return frozenset(wanted)


_schedule = lru_cache(maxsize=None)(_Schedule)


def run(launch: Launch, x: Tensor) -> Tensor | None:
    """None if the steps must run one by one, which also names a tensor that does not fit."""
    schedule, device = _schedule(launch.plan), x.device
    if type(x) not in _PLAIN or not schedule.is_plain or x.dtype not in DTYPE_CODES:
        return None
    is_mixed = device.type != "meta" and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_mixed else x.dtype
    if torch.jit.is_tracing() or (kernels := backends.select(device, dtype)) is None:
        return None
    values = launch.values(x.flatten(0, 1) if x.dim() == 3 else x)
    learned = [values[INPUT], *[values[place] for place in schedule.learned]]
    for_backward = torch.is_grad_enabled() and any(x.requires_grad for x in learned)
    if not schedule.fits(values, is_mixed) or (for_backward and x.dim() == 3):
        return None

    forward = Forward()
    forward.kernels, forward.values, forward.twins = kernels, values, values
    forward.device, forward.dtype, forward.for_backward = device, dtype, for_backward
    forward.widens = is_mixed and device.type == "cuda"
    forward.dropouts = iter(draw_each([values[place] for place in schedule.rates], device))
    if for_backward:
        return cast(Tensor, apply(_Node, (schedule, forward), *learned))
    with torch.no_grad():
        _walk(schedule, forward)
    out: Tensor = values[schedule.passes[-1].out]
    return out.unflatten(0, x.shape[:2]) if x.dim() == 3 else out


def _walk(schedule: _Schedule, run: Forward) -> tuple[list[tuple[Any, int]], list[Any]]:
    """Returns each pass's call with the end of its saved tensors, and all of those."""
    values, calls, saved = run.values, [], list[Any]()
    if run.kernels.is_for_gpu:
        weights = [values[place] for place in schedule.weights]
        run.twins = values.copy()
        twins = twins_of(weights, run.dtype, casts_missing=run.for_backward)
        for place, twin in zip(schedule.weights, twins, strict=True):
            run.twins[place] = twin
    for step, dead in zip(schedule.passes, schedule.dead, strict=True):
        call, tensors = step.forward(run)
        if run.for_backward:
            saved += tensors
            calls.append((call, len(saved)))
        for place in dead:
            values[place] = None
    return calls, saved


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, launch: tuple[_Schedule, Forward], *learned: Tensor) -> Tensor:
        schedule, run = launch
        calls, saved = _walk(schedule, run)
        keep(ctx, schedule, run.kernels, calls, *[run.values[place] for place in schedule.fixed])
        ctx.save_for_backward(*saved)
        return cast(Tensor, run.values[schedule.passes[-1].out])

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        schedule: _Schedule = ctx.call[0]
        kernels: Kernels = ctx.call[1]
        saved, kept, start = ctx.saved_tensors, dict[Pass, Kept](), 0
        for step, (call, end) in zip(schedule.passes, ctx.call[2], strict=True):
            kept[step], start = (call, saved[start:end]), end
        wanted, last = schedule.wanted(ctx.needs_input_grad[1:]), schedule.passes[-1].out
        run = Backward(kernels, kept, wanted, last + 1)
        grads = run.grads
        grads[last] = grad
        for step in reversed(schedule.passes):
            if step.out in wanted and grads[step.out] is not None:
                step.backward(run, *kept[step])
            for place in step.outputs:
                grads[place] = None
        return None, *[grads[i] if i in wanted else None for i in (INPUT, *schedule.learned)]
