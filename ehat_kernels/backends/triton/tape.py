"""Notes the launches of some work, and repeats them on other memory without the launchers.

A tape holds each launch's compiled kernel and arguments. A pointer is an offset from one of the
addresses that a replay is given. Triton takes it as a plain number, and so asks the driver nothing.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import launch
from .launch import Kernel, ceil_div

aten = torch.ops.aten
_ALLOCATORS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty
_BLOCK = 4096

Place = tuple[int, int]  # which of a replay's numbers, and an offset from it


class Unrecordable(Exception):
    """Raised for work that needs more than Triton's launches, and so cannot go on a tape."""


class Call(NamedTuple):
    run: Callable[..., None]
    programs: int
    stream_of: Callable[[int | None], object]
    arguments: tuple[object, ...]  # those after the stream


@Kernel
def zero_kernel(out: tl.tensor, length: tl.int64, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.zeros((BLOCK,), out.dtype.element_ty), at < length)


class Recorder(TorchDispatchMode):
    """Records launches. It keeps every new tensor alive, so that no address is used twice."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[Tensor] = []

    @contextmanager
    def noting(self) -> Iterator[list[Call]]:
        """Each launch is really made, which compiles it. So the work should have no rows."""
        calls: list[Call] = []

        def note(kernel: Kernel, programs: int, device: torch.device, *given: Any) -> None:
            calls.append(_resolved(kernel, programs, device, *given))
            launch.observers[thread] = note

        launch.observers[thread := get_ident()] = note
        try:
            with self:
                yield calls
        finally:
            launch.observers.pop(thread, None)

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if operator is aten.zero_.default and (x := args[0]).is_contiguous():
            zero_kernel(ceil_div(x.numel(), _BLOCK), x.device, x, x.numel(), BLOCK=_BLOCK)
            return x
        if not operator.is_view and operator.overloadpacket not in _ALLOCATORS:
            raise Unrecordable(operator)
        out = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.allocations.append(out)
        return out


def _resolved(
    kernel: Kernel,
    programs: int,
    device: torch.device,
    args: tuple[object, ...],
    options: dict[str, object],
) -> Call:
    del launch.observers[get_ident()]
    if launch.INTERPRETED:
        return Call(_interpreting(kernel, args, options), programs, lambda _: None, args)
    with _disable_current_modes():
        kernel(programs, device, *args, **options)
    if (variant := kernel.variants.get(kernel.key(device.index, args, options))) is None:
        raise Unrecordable(kernel)
    run, stream_of, handles, constants = variant
    return Call(run, programs, stream_of, (*handles, *args, *constants))


def _interpreting(
    kernel: Kernel, noted: tuple[object, ...], options: dict[str, object]
) -> Callable[..., None]:
    """Triton's interpreter takes no plain number as a pointer."""

    def typed(value: Any, like: object) -> Any:
        if isinstance(like, tuple):
            return tuple(map(typed, value, like))
        if isinstance(like, torch.dtype) and isinstance(value, int):
            return torch.frombuffer((ctypes.c_char * like.itemsize).from_address(value), dtype=like)
        return value

    def dtypes_of(value: object) -> object:
        return tuple(map(dtypes_of, value)) if type(value) is tuple else getattr(value, "dtype", 0)

    dtypes = dtypes_of(noted)

    def run(programs: int, *rest: object) -> None:
        kernel.jitted[programs,](*typed(rest[3:], dtypes), **options)

    return run


def may_run() -> bool:
    """Whether tapes may run now. A profiler would miss them, and a graph keep their seeds."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (launch.PROFILERS or is_capturing)


def tensors_in(calls: Sequence[Call]) -> Iterator[Tensor]:
    for argument in (argument for call in calls for argument in call.arguments):
        members = argument if type(argument) is tuple else (argument,)
        yield from (member for member in members if isinstance(member, Tensor))


class Tape:
    """Recorded launches, which a call replays on other addresses.

    `place_of` is asked about each tensor and integer. Where it says None, that one is a constant.
    """

    def __init__(
        self, calls: Sequence[Call], place_of: Callable[[Tensor | int], Place | None]
    ) -> None:
        # A replay's list of values has the constants, then the places, and then tuples of those.
        self._constants: list[object] = []
        self._places: dict[Place, int] = {}
        tuples: list[list[tuple[int, int]]] = []

        def slot(value: object) -> tuple[int, int]:
            if type(value) is tuple and value and isinstance(value[0], Tensor):
                tuples.append([*map(slot, value)])
                return 2, len(tuples) - 1
            place = place_of(value) if isinstance(value, Tensor) or type(value) is int else None
            if place is not None:
                return 1, self._places.setdefault(place, len(self._places))
            self._constants.append(value)
            return 0, len(self._constants) - 1

        slots = [[*map(slot, call.arguments)] for call in calls]
        starts = 0, len(self._constants), len(self._constants) + len(self._places)

        def getter(chosen: list[tuple[int, int]]) -> Callable[[list[object]], Sequence[object]]:
            first, *others = (starts[part] + number for part, number in chosen)
            return itemgetter(first, *others) if others else lambda values: (values[first],)

        self._tuples = [*map(getter, tuples)]
        self._stream_of = calls[0].stream_of
        self.launches = [
            (call.run, call.programs, getter(arguments))
            for call, arguments in zip(calls, slots, strict=True)
        ]

    def __call__(self, numbers: Sequence[int], device: torch.device) -> None:
        if (index := device.index) is not None and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(numbers, device)
        values = self._constants + [numbers[which] + offset for which, offset in self._places]
        values += [get(values) for get in self._tuples]
        stream = self._stream_of(index)
        for run, programs, arguments in self.launches:
            run(programs, 1, 1, stream, *arguments(values))
