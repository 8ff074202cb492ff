"""How the ops appear to autograd and to `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from ...backends import for_compiler
from ...size import Size

Function = TypeVar("Function", bound=Callable[..., object])


class Context(Protocol):
    """What the ops use of autograd's `ctx`."""

    call: tuple[Any, ...]  # as `keep` left it
    versions: list[tuple[Tensor, int]]
    grads: Sequence[Tensor | None] | None  # that a forward pass has already computed
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def opaque(function: Function) -> Function:
    """Makes a function one graph break. Its traced fragments would recompile for each subnet."""
    return cast(Function, torch.compiler.disable(function))


def traceable(function: Function) -> Function:
    """Lets a compiler trace an op if its first tensor's device has kernels, or else hides it."""
    hidden, first = opaque(function), function.__code__.co_varnames[0]

    @wraps(function)
    def op(*args: Any, **options: Any) -> object:
        if torch.compiler.is_compiling():
            is_direct = bool(for_compiler((args[0] if args else options[first]).device))
        else:
            is_direct = get_eval_frame_callback() is None  # or a compiler would take up its parts
        return (function if is_direct else hidden)(*args, **options)

    return cast(Function, op)


def opaque_backward(backward: Function) -> Function:
    """Hides a backward pass from compilers, and refuses what would give a wrong gradient."""

    @wraps(backward)
    def guarded(ctx: Context, *grads: Tensor) -> object:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "eHAT's kernels have no second derivative, so they refuse create_graph=True; run "
                'the forward pass under ehat_kernels.use_backend("torch")'
            )
        for x, version in ctx.versions:
            if x._version != version:
                raise RuntimeError(
                    f"a mask, offsets, a size or a rate ({x.dtype}, {list(x.shape)}) was modified "
                    f"in place between an op's forward and backward pass"
                )
        return backward(ctx, *grads)

    return cast(Function, opaque(guarded))


class _NoContext:
    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def keep(ctx: Context, *call: object) -> None:
    """Leaves specs to the backward pass. Autograd does not see the tensors in them."""
    if type(ctx) is not _NoContext:
        ctx.call, ctx.versions = call, _versions(call, [])


_PLAIN = frozenset((int, float, bool, str, type(None), torch.dtype, list))


def _versions(
    spec: tuple[object, ...], found: list[tuple[Tensor, int]]
) -> list[tuple[Tensor, int]]:
    for item in spec:
        if type(item) in _PLAIN:
            continue
        if isinstance(item, tuple):
            _versions(item, found)
        elif isinstance(x := item.value if type(item) is Size else item, Tensor):
            found += [] if x.is_inference() else [(x, x._version)]
    return found


def apply(function: type[torch.autograd.Function], *inputs: object) -> Any:
    """`function.apply`, without its cost where nothing is recorded."""
    if not torch.is_grad_enabled():
        return function.forward(_NoContext(), *inputs)
    if torch._C._are_functorch_transforms_active():
        return function.apply(*inputs)
    # The Python half of `apply` serves only those transforms.
    return super(torch.autograd.Function, function).apply(*inputs)  # type: ignore[misc]
