"""Hands plans to C++, which checks them and runs them in one call and one parallel region."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from .. import backends
from ..backends.host import read_dropout
from ..backends.interface import ACTIVATIONS, LinearSpec, reaches
from ..dtypes import DTYPE_CODES
from ..extension import cpu_extension
from ..memory import empty, empty_like
from ..offsets import Offsets
from ..ops.base.autograd import Context, apply, keep, opaque_backward
from ..ops.dropout import draw_each
from ..size import Size
from .recording import INPUT, Launch, Plan, Step
from .steps import AttentionOptions

_GIVEN = -1
_MOST_ROWS = 4096  # beyond which Python's time is nothing, and an interrupt would wait too long
# As in csrc/cpu/plan.h, which lists each step's operands and sizes.
_OPS = "linear", "norm", "head_norm", "attention", "rotary", "gate", "add", "take", "put"


class _CheckedRun(Protocol):
    """The `Run` of csrc/cpu/plan.h: launches that have passed their checks."""

    def kept_bytes(self) -> int: ...
    def workspace_bytes(self) -> int: ...
    def result_shape(self) -> Sequence[int]: ...
    def __call__(
        self, kernels: object, workspace: int, kept: int, out: int, threads: int, /
    ) -> None: ...


def kernels_for(x: Tensor, rows: int | None = None) -> object:
    """The C++ kernels, if the ops would now give them all their work on `x`, or on so many rows."""
    if not x.is_cpu or x.dtype not in DTYPE_CODES:
        return None
    if not (kernels := backends.select(x.device, x.dtype)) or kernels.is_for_gpu:
        return None
    rows = x.shape[:-1].numel() if rows is None else rows
    is_recorded, autocast = torch.is_grad_enabled(), _autocast()
    if torch.jit.is_tracing() or not rows or (not is_recorded and (autocast or rows > _MOST_ROWS)):
        return None
    return kernels.for_product(LinearSpec(rows, 1, 1, autocast or x.dtype), is_recorded).for_plans


class _Lowered:
    """A plan in the terms of csrc/cpu/plan.h. The lists hold places among a launch's values."""

    def __init__(self, plan: Plan) -> None:
        self.tensors, self.sizes, self.rates = list[int](), list[int](), list[int]()
        self._plan, self._numbers = plan, {INPUT: 0}
        self._calls: list[tuple[str, list[int], str | None, AttentionOptions]] = []
        self._norms, self._offsets = list[int](), plan.given_of(Offsets)
        self._natives: dict[tuple[object, ...], object] = {}
        is_on_host = not plan.given_of(Size)
        for step in plan.steps if is_on_host else ():
            self._lower(step)
        rates = [step.arguments.rate for step in plan.steps if hasattr(step.arguments, "rate")]
        self.infers = is_on_host and all(map(plan.is_constant, rates))
        self.trains = is_on_host and all(map(self._has_gradient, plan.steps))

    def _has_gradient(self, step: Step) -> bool:
        """C++ takes BERT's kind of layer backwards."""
        given, plan = step.arguments, self._plan
        if step.op == "attention":
            return given.keys.k in plan.producers and plan.is_constant(given.relative_bias)
        if step.op == "norm":
            return not plan.is_constant(given.residual)
        return step.op == "linear" and (given.x == INPUT or given.x in plan.producers)

    def _lower(self, step: Step) -> None:
        given, sizes = step.arguments, list[int]()
        match step.op:
            case "linear":
                for out, weight, bias in zip(
                    step.outputs, given.weights, given.biases, strict=True
                ):
                    self._add(step, out, [given.x, weight, bias], [given.out_features])
                return
            case "norm":
                operands = [given.x, given.residual, *given.norm[:2]]
            case "head_norm":
                operands = [given.x, given.norm.weight]
            case "attention":
                k, v, key_mask, key_offsets, _ = given.keys
                operands = [given.q, k, v, key_mask]
                operands += [given.offsets, key_offsets, given.relative_bias]
                is_grouped = not self._plan.is_constant(given.key_heads)
                sizes = [given.heads, given.key_heads if is_grouped else given.heads]
            case "take":
                operands, sizes = [given.x, given.numbers], [given.width]
            case "put":
                operands = [given.cache, given.slots, given.x]
            case _:
                operands = [*vars(given).values()][:2]
        self._add(step, step.outputs[0], operands, sizes)

    def _add(self, step: Step, output: int, operands: list[int], sizes: list[int]) -> None:
        given = vars(step.arguments)
        self.tensors += [place for place in operands if place not in self._numbers]
        self.sizes += sizes
        if step.op in ("norm", "attention"):
            self.rates.append(given["rate"])
        if norm := given.get("norm"):
            self._norms += norm.eps, norm.is_rms
        numbers = [self._numbers.get(place, _GIVEN) for place in operands]
        self._calls.append(
            (step.op, numbers, given.get("activation"), given.get("options", AttentionOptions()))
        )
        self._numbers[output] = len(self._calls)

    def bound(self, launch: Launch) -> tuple[object, list[Tensor | None], list[int], list[float]]:
        """The C++ plan, and the launch's tensors, sizes and rates."""
        values = launch.values(None)
        for place in self._offsets:
            values[place] = values[place].values
        norms = tuple([values[place] for place in self._norms])
        if (native := self._natives.get(norms)) is None:
            native = self._natives[norms] = self._built(norms)
        tensors, sizes = [values[i] for i in self.tensors], [values[i] for i in self.sizes]
        return native, tensors, sizes, [values[i] for i in self.rates]

    def _built(self, norms: Sequence[object]) -> object:
        """`norms` has each one's eps, and whether it is an RMSNorm."""
        steps, rest = [], iter(norms)
        for op, numbers, activation, (causal, window, scale) in self._calls:
            eps, is_rms = (next(rest), next(rest)) if op.endswith("norm") else (0.0, False)
            options = ACTIVATIONS.index(activation), eps, is_rms, *reaches(causal, window), scale
            steps.append(cpu_extension().Step(_OPS.index(op), numbers, *options))
        return cpu_extension().Plan(steps)


_lowered = lru_cache(maxsize=None)(_Lowered)


class Chain:
    """A sequence of launches without gradients, of which each takes the result of the one before.
    Each call reads their tensors' addresses anew."""

    def __init__(self, kernels: object, launches: Sequence[Launch]) -> None:
        self.kernels = kernels
        self._launches = [(*_lowered(launch.plan).bound(launch)[:3], ()) for launch in launches]

    @classmethod
    def of(cls, kernels: object, launches: Sequence[Launch]) -> "Chain | None":
        """None if some launch has dropout, or a size that is not on the host."""
        suits = all(_lowered(launch.plan).infers for launch in launches)
        return cls(kernels, launches) if suits else None

    def __call__(self, x: Tensor) -> Tensor | None:
        """Where an operand does not fit, nothing is written and the result is None: the ops will
        serve that call, or say what is wrong with it."""
        try:
            checked = cpu_extension().Run(x, self._launches, False, None)
        except ValueError:
            return None
        return _result(self.kernels, checked, x, 0)


def run(launch: Launch, x: Tensor) -> Tensor | None:
    """One launch, in training as one node of autograd. None if C++ does not serve it."""
    if not (kernels := kernels_for(x)):
        return None
    if not torch.is_grad_enabled():
        chain = Chain.of(kernels, [launch])
        return chain(x) if chain else None
    if not (lowered := _lowered(launch.plan)).trains:
        return None
    plan, given, sizes, rates = lowered.bound(launch)
    masks = iter(draw_each([rate for rate in rates if rate], x.device))
    dropouts = [read_dropout(next(masks) if rate else None) for rate in rates]
    call = _Call(plan, sizes, dropouts, _autocast())
    try:
        checked = call.checked([x, *given])
    except ValueError:
        return None
    return cast(Tensor, apply(_Node, (kernels, call, checked), x, *given))


class _Call(NamedTuple):
    plan: object
    sizes: list[int]
    dropouts: list[tuple[float, int]]
    autocast: torch.dtype | None

    def checked(self, tensors: Sequence[Tensor | None]) -> _CheckedRun:
        launch = self.plan, tensors[1:], self.sizes, self.dropouts
        return cpu_extension().Run(
            tensors[0], [launch], True, self.autocast and DTYPE_CODES[self.autocast]
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, bound: tuple[object, _Call, _CheckedRun], x: Tensor, *given: Tensor
    ) -> Tensor:
        kernels, call, checked = bound
        kept = _bytes(checked.kept_bytes(), x)
        keep(ctx, kernels, call)
        ctx.save_for_backward(kept, x, *given)
        return _result(kernels, checked, x, kept.data_ptr())

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, call), (kept, *tensors) = ctx.call, ctx.saved_tensors
        wanted = zip(tensors, ctx.needs_input_grad[1:], strict=True)
        grads = [empty_like(x) if is_wanted else None for x, is_wanted in wanted]
        grad = grad.contiguous()
        try:
            checked = cpu_extension().Backward(
                call.checked(tensors), kept, grad, grads[0], grads[1:]
            )
        except ValueError as error:
            raise ValueError(
                f"a layer's tensor has changed since the forward pass, or has no storage: {error}"
            ) from None
        workspace = _bytes(checked.workspace_bytes(), grad)
        checked(kernels, workspace.data_ptr(), torch.get_num_threads())
        return None, *grads


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _bytes(count: int, beside: Tensor) -> Tensor:
    return empty((count,), torch.uint8, beside.device)


def _result(kernels: object, checked: _CheckedRun, x: Tensor, kept: int) -> Tensor:
    workspace = _bytes(checked.workspace_bytes(), x)
    out = empty(tuple(checked.result_shape()[-x.dim() :]), x.dtype, x.device)
    checked(kernels, workspace.data_ptr(), kept, out.data_ptr(), torch.get_num_threads())
    return out
