"""How the ops appear to autograd and to `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.autograd.function import once_differentiable

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(function: Function) -> Function:
    """One graph break. Traced, it would be cut into fragments that recompile for each subnet."""
    return cast(Function, torch.compiler.disable(function))


def opaque_backward(backward: Function) -> Function:
    """For a compiled function that calls `backward` itself. There is no second derivative."""
    once = once_differentiable(backward)

    @wraps(backward)
    def guarded(*args: Any) -> Any:
        return once(*args) if torch.is_grad_enabled() else backward(*args)

    return cast(Function, opaque(guarded))


class _NoContext:
    def save_for_backward(self, *tensors: Any) -> None:
        pass


def apply(function: type[torch.autograd.Function], *inputs: Any) -> Any:
    """`function.apply`, without its cost where nothing is recorded."""
    if not torch.is_grad_enabled():
        return function.forward(_NoContext(), *inputs)
    if torch._C._are_functorch_transforms_active():
        return function.apply(*inputs)
    # The Python half of `apply` serves only those transforms.
    return super(torch.autograd.Function, function).apply(*inputs)  # type: ignore[misc]
