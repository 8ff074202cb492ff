"""Launch plans for the CPU: kernel calls that are recorded once, and that C++ checks and runs.

A plan holds no tensor and no size, but getters, which find them in each call's arguments. So it
serves any subnet, and a weight may be replaced at any time. Only `ehat` uses this module.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import backends
from .backends.interface import DTYPE_CODES, GATES, LinearSpec, reaches
from .memory import empty

Call = TypeVar("Call")
Getter = Callable[[Call], Any]
Operand = int | Getter[Call]  # the plan's input or a step's result, or else a tensor that is given

INPUT, _GIVEN = 0, -1
_MOST_ROWS = 4096  # beyond which Python's time is nothing, and an interrupt would wait too long
# As in csrc/cpu/plan.h, which lists each step's operands and sizes.
_OPS = "linear", "norm", "head_norm", "attention", "rotary", "gate", "add", "take", "put"
_ELEMENTS = DTYPE_CODES | {torch.int32: 3, torch.int64: 4, torch.bool: 5}
_OTHER = 6


class Options(NamedTuple):
    activation: str | None = None
    eps: float = 0.0
    is_rms: bool = False
    causal: bool = False
    window: int | None = None
    scale: float | None = None


class Plan(Generic[Call]):
    def __init__(self) -> None:
        self._steps: list[tuple[object, ...]] = []
        self.tensors: list[Getter[Call]] = []
        self.sizes: list[Getter[Call]] = []

    def step(
        self, op: str, *operands: Operand[Call], sizes: Sequence[Getter[Call]] = (), **options: Any
    ) -> int:
        """Records a call, and returns its result as an operand. The last one is the plan's."""
        own, numbers = Options(**options), [_GIVEN if callable(x) else x for x in operands]
        self.tensors += [x for x in operands if callable(x)]
        self.sizes += sizes
        arithmetic = GATES.index(own.activation), own.eps, own.is_rms
        mask = *reaches(own.causal, own.window), own.scale
        self._steps.append((_OPS.index(op), numbers, *arithmetic, *mask))
        return len(self._steps)

    @cached_property
    def native(self) -> Any:
        from .backends.cpu import native

        return native.Plan([native.Step(*step) for step in self._steps])


def kernels_for(x: Tensor) -> Any:
    """The C++ kernels, if the ops would now give them all their work on `x`, and record nothing."""
    if not x.is_cpu or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    if not 0 < (rows := x.shape[:-1].numel()) <= _MOST_ROWS or torch.jit.is_tracing():
        return None
    kernels = backends.select(x.device, x.dtype)
    return kernels and kernels.for_product(LinearSpec(rows, 1, 1, x.dtype), False).for_plans


def run(kernels: Any, x: Tensor, launches: Sequence[tuple[Plan[Call], Call]]) -> Tensor | None:
    """Each plan takes the result of the one before. Where an operand does not fit, nothing is
    written and the result is None: the ops will serve that call, or say what is wrong with it."""
    from .backends.cpu import native

    given = [[get(call) for get in plan.tensors] for plan, call in launches]  # kept to the end
    bound = [
        (plan.native, _described(tensors), [get(call) for get in plan.sizes])
        for (plan, call), tensors in zip(launches, given, strict=True)
    ]
    try:
        checked = native.Run(*_described([x]), bound)
    except ValueError:
        return None
    workspace = empty((checked.workspace_bytes() // 4,), torch.float32, x.device)
    out = empty(tuple(checked.result_shape()[-x.dim() :]), x.dtype, x.device)
    checked(kernels, workspace.data_ptr(), out.data_ptr(), torch.get_num_threads())
    return out


def _described(tensors: Sequence[Tensor | None]) -> list[tuple[object, ...] | None]:
    return [
        None
        if x is None
        else (x.data_ptr() if x.is_cpu else 0, _ELEMENTS.get(x.dtype, _OTHER), x.shape, x.stride())
        for x in tensors
    ]
