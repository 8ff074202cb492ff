"""Launch plans for the CPU: kernel calls that are recorded once, and that C++ checks and runs.

A plan holds no tensor and no size, but getters, which find them in each call's arguments. So it
serves any subnet, and a weight may be replaced at any time. Only `ehat` uses this module.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from . import backends
from .backends.host import read_dropout
from .backends.interface import GATES, LinearSpec, reaches
from .dtypes import DTYPE_CODES
from .memory import empty, empty_like
from .ops.dropout import draw
from .ops.recording import Context, apply, keep, opaque_backward

Call = TypeVar("Call")
Getter = Callable[[Call], Any]
Operand = int | Getter[Call]  # the plan's input or a step's result, or else a tensor that is given

INPUT, _GIVEN = 0, -1
_CPU = torch.device("cpu")
_MOST_ROWS = 4096  # beyond which Python's time is nothing, and an interrupt would wait too long
# As in csrc/cpu/plan.h, which lists each step's operands and sizes.
_OPS = "linear", "norm", "head_norm", "attention", "rotary", "gate", "add", "take", "put"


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
        self.rates: list[Getter[Call]] = []  # of dropout, in each norm and attention

    def step(
        self,
        op: str,
        *operands: Operand[Call],
        sizes: Sequence[Getter[Call]] = (),
        dropout: Getter[Call] = lambda _: 0.0,
        **options: Any,
    ) -> int:
        """Records a call, and returns its result as an operand. The last one is the plan's."""
        own, numbers = Options(**options), [_GIVEN if callable(x) else x for x in operands]
        self.tensors += [x for x in operands if callable(x)]
        self.sizes += sizes
        self.rates += [dropout] * (op in ("norm", "attention"))
        arithmetic = GATES.index(own.activation), own.eps, own.is_rms
        mask = *reaches(own.causal, own.window), own.scale
        self._steps.append((_OPS.index(op), numbers, *arithmetic, *mask))
        return len(self._steps)

    @cached_property
    def native(self) -> Any:
        return _native().Plan([_native().Step(*step) for step in self._steps])


def kernels_for(x: Tensor, rows: int | None = None) -> Any:
    """The C++ kernels, if the ops would now give them all their work on `x`, or on so many rows."""
    rows = x.shape[:-1].numel() if rows is None else rows
    if not x.is_cpu or torch.jit.is_tracing() or not rows:
        return None
    is_recorded, autocast = torch.is_grad_enabled(), _autocast()
    if not is_recorded and (autocast or rows > _MOST_ROWS):
        return None
    if x.dtype not in DTYPE_CODES or not (kernels := backends.select(x.device, x.dtype)):
        return None
    return kernels.for_product(LinearSpec(rows, 1, 1, autocast or x.dtype), is_recorded).for_plans


class Chain(Generic[Call]):
    """Plans with their tensors and sizes, of which each takes the result of the one before. Each
    call asks the tensors anew where they lie."""

    def __init__(self, kernels: Any, launches: Sequence[tuple[Plan[Call], Call]]) -> None:
        self.kernels = kernels
        self._launches = [
            (
                plan.native,
                [get(call) for get in plan.tensors],
                [get(call) for get in plan.sizes],
                (),
            )
            for plan, call in launches
        ]

    def __call__(self, x: Tensor) -> Tensor | None:
        """Where an operand does not fit, nothing is written and the result is None: the ops will
        serve that call, or say what is wrong with it."""
        try:
            checked = _native().Run(x, self._launches, False, None)
        except ValueError:
            return None
        return _result(self.kernels, checked, x, 0)


class Node(Generic[Call]):
    """One plan of linears, attention and norms as a node of autograd, with autocast. Its dropout
    is drawn when it is made."""

    def __init__(self, kernels: Any, plan: Plan[Call], call: Call) -> None:
        dropouts = [read_dropout(draw(get(call), _CPU)) for get in plan.rates]
        self._launch = _Launch(
            plan.native, [get(call) for get in plan.sizes], dropouts, _autocast()
        )
        self._kernels, self._given = kernels, [get(call) for get in plan.tensors]

    def __call__(self, x: Tensor) -> Tensor | None:
        """As for a chain, the result is None where an operand does not fit."""
        tensors = x, *self._given
        try:
            checked = self._launch.checked(tensors)
        except ValueError:
            return None
        return cast(Tensor, apply(_Planned, (self._kernels, self._launch, checked), *tensors))


class _Launch(NamedTuple):
    plan: Any
    sizes: list[int]
    dropouts: list[tuple[float, int]]
    autocast: torch.dtype | None

    def checked(self, tensors: Sequence[Tensor | None]) -> Any:
        launch = self.plan, tensors[1:], self.sizes, self.dropouts
        return _native().Run(
            tensors[0], [launch], True, self.autocast and DTYPE_CODES[self.autocast]
        )


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: tuple[Any, _Launch, Any], x: Tensor, *given: Tensor) -> Tensor:
        kernels, launch, checked = call
        kept = _bytes(checked.kept_bytes(), x)
        keep(ctx, kernels, launch)
        ctx.save_for_backward(kept, x, *given)
        return _result(kernels, checked, x, kept.data_ptr())

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, launch), (kept, *tensors) = ctx.call, ctx.saved_tensors
        wanted = zip(tensors, ctx.needs_input_grad[1:], strict=True)
        grads = [empty_like(x) if is_wanted else None for x, is_wanted in wanted]
        grad = grad.contiguous()
        try:
            checked = _native().Backward(launch.checked(tensors), kept, grad, grads[0], grads[1:])
        except ValueError as error:
            raise ValueError(
                f"a layer's tensor has changed since the forward pass, or has no storage: {error}"
            ) from None
        workspace = _bytes(checked.workspace_bytes(), grad)
        checked(kernels, workspace.data_ptr(), torch.get_num_threads())
        return None, *grads


@cache
def _native() -> Any:
    """Not at import, since the extension may be missing."""
    from .backends.cpu import native

    return native


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _bytes(count: int, beside: Tensor) -> Tensor:
    return empty((count,), torch.uint8, beside.device)


def _result(kernels: Any, checked: Any, x: Tensor, kept: int) -> Tensor:
    workspace = _bytes(checked.workspace_bytes(), x)
    out = empty(tuple(checked.result_shape()[-x.dim() :]), x.dtype, x.device)
    checked(kernels, workspace.data_ptr(), kept, out.data_ptr(), torch.get_num_threads())
    return out
