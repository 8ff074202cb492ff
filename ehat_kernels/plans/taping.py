"""Records a plan's tapes, in a dry run of both passes on placeholders with no rows in use."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Dropout, Kernels, LinearSpec
from ..offsets import Offsets
from ..ops.base.weight_buffers import WeightBuffers, cast_copies, lending
from ..size import Size
from .passes import Backward, Forward
from .recording import INPUT, Plan, Step
from .schedule import Schedule

_ALIGNMENT = 256
_FIRST_SEED = 2**61 + 0x5EED5EED5EED  # a placeholder, which no size or address equals

Replay = Callable[[Sequence[int], torch.device], None]


class Operands:
    """The places of a plan's operands, by what a tape needs to know of each."""

    def __init__(self, schedule: Schedule) -> None:
        plan, rows_of = schedule.plan, {}
        self.offsets_of: dict[int, int] = {}  # by the place of their rows
        for step in plan.steps:
            given = step.arguments
            if step.op == "attention":
                key_rows = plan.producers.get(given.keys.k, step).arguments.rows
                self.offsets_of |= {given.rows: given.offsets, key_rows: given.keys.offsets}
                rows_of[given.keys.mask] = key_rows
            elif step.op == "rotary":
                rows_of[given.turns] = given.rows
            elif step.op == "take":
                rows_of[given.numbers] = given.rows
            elif step.op in ("linear", "norm"):
                rows_of[given.x] = given.rows
        for step in plan.steps:  # it picks its rows' cosines and sines from those of all rows
            if step.op == "take":
                rows_of.setdefault(step.arguments.x, rows_of.get(INPUT))
        tensors = [INPUT, *plan.given_of(Tensor)]
        self.rows_of = {place: rows_of[place] for place in tensors if place in rows_of}
        self.whole = [place for place in tensors if place not in rows_of]
        self.numbers = [i for i in plan.given_of(int, float) if i not in self.offsets_of]
        self.result_rows = plan.steps[-1].arguments.rows
        self.suits = (
            {*self.offsets_of.values()} <= {*plan.given_of(Offsets)}
            and {*self.rows_of.values(), self.result_rows} <= self.offsets_of.keys()
            and INPUT in self.rows_of
            and all(step.op != "linear" or self._is_inner(step, plan) for step in plan.steps)
            and not plan.given_of(Size)
            and {*schedule.rates}.isdisjoint(tensors)
        )

    @staticmethod
    def _is_inner(linear: Step, plan: Plan) -> bool:
        """Only the input's gradient is cut to its rows, and not a source's."""
        return linear.arguments.x == INPUT or linear.arguments.x in plan.producers


operands_of = lru_cache(maxsize=None)(Operands)


class Tapes(NamedTuple):
    """A plan's forward and backward tape, with the memory that they need.

    A replay's numbers are the addresses of the offsets, of the tensors with rows, of the whole ones
    and of those that are lent; the seeds; the addresses of what is kept, of scratch, and of the
    result or its gradient; and backwards, those of the learned tensors' gradients.
    """

    forward: Replay
    backward: Replay
    may_run: Callable[[], bool]
    kept_bytes: int
    scratch_bytes: tuple[int, int]  # of each pass
    result: tuple[int, torch.dtype]  # its width
    grads: list[tuple[torch.Size, torch.dtype] | None]
    first_lent: int
    saved: list[int]  # the other tensors that the backward pass reads
    saved_layouts: list[tuple[object, ...] | None]  # of those that are whole


def capacity_for(rows: int) -> int:
    """Up to a quarter more."""
    step = 1 << max(rows.bit_length() - 3, 4)
    return -(-rows // step) * step


def record(
    schedule: Schedule, run: Forward, lent: Sequence[Tensor | None], needs_grad: tuple[bool, ...]
) -> Tapes | None:
    """None if the launch does not fit, is large enough for the library, or needs torch."""
    from ..backends.triton import tape

    kernels = _kernels_for(schedule, run) if schedule.fits(run.values, run.is_mixed) else None
    if kernels is None:
        return None
    placeholders = _Placeholders(schedule, run, lent)
    dry_run = Forward(kernels, placeholders.values, run.dtype, run.is_mixed, for_backward=True)
    dry_run.dropouts, recorder = iter(placeholders.dropouts), tape.Recorder()
    try:
        with torch.no_grad(), lending(placeholders.lent):
            weights = [placeholders.values[place] for place in schedule.weights]
            dry_run.use_cast_copies(
                schedule.weights, cast_copies(weights, run.dtype, casts_missing=False)
            )
            with recorder.noting() as forward:
                calls, tensors = schedule.forward(dry_run)
            out, made_forward = placeholders.values[schedule.result], len(recorder.allocations)
            grad = torch.empty_like(out)
            with recorder.noting() as backward:
                grads = schedule.backward(Backward(kernels), calls, tensors, grad, needs_grad)
    except tape.Unrecordable:
        return None

    first = len(placeholders.tensors) + len(placeholders.dropouts)
    memory = _Memory(placeholders, [*recorder.allocations, grad])
    read_back = {memory.start_of(x) for x in tape.tensors_in(backward)}
    made = [x for x in recorder.allocations[:made_forward] if x is not out]
    kept_bytes = memory.lay_out([x for x in made if x.data_ptr() in read_back], first)
    scratch = memory.lay_out([x for x in made if x.data_ptr() not in read_back], first + 1)
    results = {x.data_ptr(): number for number, x in enumerate(grads, first + 3) if x is not None}
    made = [x for x in recorder.allocations[made_forward:] if x.data_ptr() not in results]
    memory.places |= {out.data_ptr(): (first + 2, 0), grad.data_ptr(): (first + 2, 0)}
    memory.places |= {address: (number, 0) for address, number in results.items()}
    unlent = placeholders.tensors[: placeholders.first_lent]
    saved = [number for number, x in enumerate(unlent) if x.data_ptr() in read_back]
    saved = sorted({*saved, *range(len(operands_of(schedule).offsets_of))})
    return Tapes(
        scratch_bytes=(scratch, memory.lay_out(made, first + 1)),
        forward=tape.Tape(forward, memory.place_of),
        backward=tape.Tape(backward, memory.place_of),
        may_run=tape.may_run,
        kept_bytes=kept_bytes,
        result=(out.size(1), out.dtype),
        grads=[None if x is None else (x.shape, x.dtype) for x in grads],
        first_lent=placeholders.first_lent,
        saved=saved,
        saved_layouts=[placeholders.layout_of(number) for number in saved],
    )


def _kernels_for(schedule: Schedule, run: Forward) -> Kernels | None:
    """The back end decides by the largest product."""
    linears = (step.arguments for step in schedule.plan.steps if step.op == "linear")
    sizes = ([run.values[i] for i in (op.rows, op.in_features, op.out_features)] for op in linears)
    rows, inputs, outputs = max(sizes, key=math.prod)
    return run.kernels.for_tape(LinearSpec(capacity_for(rows), inputs, outputs, run.dtype))


class _Placeholders:
    """A launch's values, with a new tensor for each, so that no two share an address."""

    def __init__(self, schedule: Schedule, run: Forward, lent: Sequence[Tensor | None]) -> None:
        operands, given = operands_of(schedule), run.values
        self.values, self.tensors = given.copy(), list[Tensor]()
        self.numbers: dict[int, tuple[int, int]] = {}  # that reach a kernel as plain integers
        for rows, offsets in operands.offsets_of.items():
            ends = self.values[offsets] = self._add(torch.zeros_like(given[offsets].values))
            self.values[rows] = Size(ends[-1], capacity_for(given[rows]))
            self.numbers[ends[-1].data_ptr()] = len(self.tensors) - 1, ends.nbytes - 4
        for place, rows in operands.rows_of.items():
            shape = capacity_for(given[rows]), *given[place].shape[1:]
            self.values[place] = self._add(given[place].new_empty(shape))
        self._first_whole = len(self.tensors)
        for place in operands.whole:
            self.values[place] = self._add(_like(given[place]))
            self.values[place].requires_grad_(given[place].requires_grad)
        self.first_lent = len(self.tensors)
        parts = [None if x is None else self._add(_like(x)) for x in lent]
        self.lent = {
            id(self.values[place]): WeightBuffers(parts[2 * number], parts[2 * number + 1])
            for number, place in enumerate(schedule.weights)
        }
        seeds = enumerate(schedule.rates, _FIRST_SEED)
        self.dropouts = [Dropout(float(given[place]), seed, None) for seed, place in seeds]
        for number, dropout in enumerate(self.dropouts, len(self.tensors)):
            self.numbers[dropout.seed] = number, 0

    def _add(self, x: Tensor) -> Tensor:
        self.tensors.append(x)
        return x

    def layout_of(self, number: int) -> tuple[object, ...] | None:
        x = self.tensors[number]
        return (x.shape, x.stride(), x.dtype) if number >= self._first_whole else None


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


class _Memory:
    """Where each of a dry run's tensors will lie in a replay."""

    def __init__(self, placeholders: _Placeholders, allocations: Sequence[Tensor]) -> None:
        self.places = {x.data_ptr(): (number, 0) for number, x in enumerate(placeholders.tensors)}
        self._numbers = placeholders.numbers
        self._known = {x.data_ptr() for x in (*placeholders.tensors, *allocations)}

    def start_of(self, x: Tensor) -> int:
        return x.untyped_storage().data_ptr()

    def lay_out(self, tensors: Sequence[Tensor], number: int) -> int:
        """In the buffer of that number, whose bytes it returns."""
        end = 0
        for x in tensors:
            self.places[x.data_ptr()] = number, end
            end += -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        return end

    def place_of(self, value: Tensor | int) -> tuple[int, int] | None:
        """None for a constant, such as the tensor in which lookups report a bad id."""
        if not isinstance(value, Tensor):
            return self._numbers.get(value)
        if (start := self.start_of(value)) not in self._known:
            return None
        number, offset = self.places[start]
        return number, offset + value.data_ptr() - start
