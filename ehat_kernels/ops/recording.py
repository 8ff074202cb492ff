"""How the ops appear to autograd and to `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd.function import once_differentiable

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(function: Function) -> Function:
    """One graph break. Traced, it would be cut into fragments that recompile for each subnet."""
    return cast(Function, torch.compiler.disable(function))


def opaque_backward(backward: Function) -> Function:
    """For a compiled function that calls `backward` itself. There is no second derivative."""
    return cast(Function, opaque(once_differentiable(backward)))


class _NoContext:
    def save_for_backward(self, *tensors: Any) -> None:
        pass


def apply(function: type[torch.autograd.Function], *inputs: Any) -> Any:
    """`function.apply`, without its cost where nothing is recorded."""
    if torch.is_grad_enabled():
        return function.apply(*inputs)
    return function.forward(_NoContext(), *inputs)
