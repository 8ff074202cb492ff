"""A plan's passes in order, forwards and backwards, and the one check that a launch gets."""

from collections.abc import Sequence
from functools import lru_cache
from operator import lt
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..dtypes import DTYPE_CODES
from ..ops.base.checks import MAX_SIZE
from ..ops.layer_norm import MAX_WIDTH
from ..size import Size, capacity
from .passes import PASSES, Backward, Forward, Kept, Pass
from .recording import INPUT, Plan

PLAIN_TENSORS = Tensor, nn.Parameter
_IDS = torch.int32, torch.int64

# Of a tensor that a user can replace: its place, those of its sizes, and whether it may be fp32.
_Extent = tuple[int, tuple[int, ...], bool]
Calls = list[tuple[object, int]]  # each pass's record, and the end of its saved tensors


class Schedule:
    """A plan's passes, and all else that its launches share. Lists hold places among values."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.passes, makers = plan, list[Pass](), dict[int, Pass]()
        for step in plan.steps:
            self.passes.append(PASSES[step.op](step, plan, makers))
            makers |= dict.fromkeys(step.outputs, self.passes[-1])
        last_reader = {place: step for step in plan.steps for place in step.inputs}
        self._dead = [
            [place for place in step.inputs if place in makers and last_reader[place] is step]
            for step in plan.steps
        ]
        self.result = self.passes[-1].out
        self.rates = [step.given.rate for step in self.passes if step.drops]
        tensors = [kind for kind in plan.given if issubclass(kind, Tensor)]
        self.is_plain = all(kind in PLAIN_TENSORS for kind in tensors)

        self.weights, self.biases, self.learned = list[int](), list[int](), [INPUT]
        self._extents: list[_Extent] = []
        self._inputs: list[tuple[int, int, int]] = []  # with their rows and widths
        self._ids: list[tuple[int, int]] = []  # with their rows
        self._tables: list[tuple[int, int]] = []  # with their widths
        for step in plan.steps:
            self._note(step.op, step.arguments)
        self.fixed = [place for place in plan.given_of(Tensor, Size) if place not in self.learned]
        self.wanted = lru_cache(maxsize=64)(self._wanted)

    def _note(self, op: str, given: SimpleNamespace) -> None:
        plan, extents = self.plan, list[_Extent]()
        if op == "linear":
            self.weights += given.weights
            self.biases += [place for place in given.biases if not plan.is_constant(place)]
            extents += [(i, (given.out_features, given.in_features), False) for i in given.weights]
            extents += [(i, (given.out_features,), False) for i in given.biases]
            if given.x not in plan.producers:
                self._inputs.append((given.x, given.rows, given.in_features))
        elif op == "norm":
            extents += [(i, (given.width,), True) for i in given.norm[:2]]
            if given.x == INPUT:
                self._inputs.append((INPUT, given.rows, given.width))
        elif op == "take":
            self._ids.append((given.numbers, given.rows))
            if given.x not in plan.producers:
                self._tables.append((given.x, given.width))
        elif op == "head_norm":
            extents.append((given.norm.weight, (), True))
        elif op == "attention" and not plan.is_constant(given.relative_bias):
            self.learned.append(given.relative_bias)
        self._extents += [extent for extent in extents if not plan.is_constant(extent[0])]
        places = [place for place, _, _ in (*self._extents, *self._inputs)]
        places += [place for place, _ in self._tables]
        self.learned = list(dict.fromkeys(self.learned + places))

    def fits(self, values: list[Any], is_mixed: bool) -> bool:
        """Whether the kernels would stay inside every tensor, and read it as what it is."""
        device, dtype = values[INPUT].device, values[INPUT].dtype
        for place, rows, width in self._inputs:
            shape, rows = values[place].shape, values[rows]
            wanted = shape[0] if rows is None else capacity(rows), capacity(values[width])
            if shape != wanted or not 0 < shape[0] <= MAX_SIZE or not 0 < shape[1] <= MAX_WIDTH:
                return False
        for place, rows in self._ids:
            ids = values[place]
            is_whole = ids.shape == (capacity(values[rows]),)
            if not is_whole or ids.dtype not in _IDS or ids.device != device:
                return False
        for place, width in self._tables:
            x = values[place]
            if x.dim() != 2 or x.device != device or x.dtype not in (dtype, torch.float32):
                return False
            if x.shape[1] < capacity(values[width]) or not (x.data_ptr() or x.is_meta):
                return False
        for place, sizes, may_be_wide in self._extents:
            x, least = values[place], [capacity(values[i]) for i in sizes] or [1]
            if x.device != device or len(shape := x.shape) != len(least):
                return False
            if any(map(lt, shape, least)) or not (x.data_ptr() or x.is_meta):
                return False
            if x.dtype != dtype and not (
                x.dtype in DTYPE_CODES if is_mixed else may_be_wide and x.dtype == torch.float32
            ):
                return False
        return True

    def _wanted(self, needs_grad: tuple[bool, ...]) -> frozenset[int]:
        """The values that lie between the result and a tensor that needs a gradient."""
        wanted = {place for place, needs in zip(self.learned, needs_grad, strict=True) if needs}
        for step in self.plan.steps:
            wanted.update(step.outputs if wanted & step.inputs else ())
        return frozenset(wanted)

    def forward(self, run: Forward) -> tuple[Calls, list[Tensor]]:
        """Leaves the result among the values, and returns what `backward` needs."""
        values, calls, saved = run.values, Calls(), list[Tensor]()
        for step, dead in zip(self.passes, self._dead, strict=True):
            call, tensors = step.forward(run)
            if run.for_backward:
                saved += tensors
                calls.append((call, len(saved)))
            for place in dead:
                values[place] = None
        return calls, saved

    def backward(
        self,
        run: Backward,
        calls: Calls,
        saved: Sequence[Tensor],
        grad: Tensor,
        needs_grad: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """The gradients of the `learned` values."""
        kept, start = dict[Pass, Kept](), 0
        for step, (call, end) in zip(self.passes, calls, strict=True):
            kept[step], start = (call, saved[start:end]), end
        wanted, grads = self.wanted(needs_grad), [None] * self.result + [grad]
        run.kept, run.wanted, run.grads = kept, wanted, grads
        for step in reversed(self.passes):
            if step.out in wanted and grads[step.out] is not None:
                step.backward(run, *kept[step])
            for place in step.outputs:
                grads[place] = None
        return [grads[place] if place in wanted else None for place in self.learned]


schedule_of = lru_cache(maxsize=None)(Schedule)
