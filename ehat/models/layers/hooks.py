"""Refuses hooks and adapters that would never run."""

import torch
from torch import nn

from ...errors import InputError
from .layer import Layer
from .parts import OffsetRMSNorm

_ONLY_HOLDS = nn.Module.forward
_HOLDERS_IN_A_LAYER = frozenset(
    kind.forward
    for kind in (nn.Module, nn.Linear, nn.LayerNorm, nn.RMSNorm, OffsetRMSNorm, nn.Identity)
)


@torch.compiler.disable
def check_nothing_added(model: nn.Module) -> None:
    """Refuses a hook or an adapter inside a layer, which hands its modules' weights straight to the
    kernels and calls none of them."""
    if (module := _first_ignored(model, in_layer=False)) is not None:
        name = next(name for name, candidate in model.named_modules() if candidate is module)
        raise InputError(
            f"{name} has a hook or an adapter, but eHAT reads its weights and never calls it. Put "
            f"a hook on a whole layer, and merge an adapter first, as with PEFT's merge_and_unload"
        )


def is_hooked(module: nn.Module) -> bool:
    """Whether it has any hook. Accelerate's replace `forward` on the module itself."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether nobody could tell if its work were done without calling it."""
    has_global_hook = nn.modules.module._has_any_global_hook()
    return type(module) is kind and not is_hooked(module) and not has_global_hook


def _first_ignored(parent: nn.Module, in_layer: bool) -> nn.Module | None:
    for module in parent._modules.values():
        if module is None:
            continue
        forward = type(module).forward
        is_never_called = in_layer or forward is _ONLY_HOLDS
        if is_never_called and (forward not in _HOLDERS_IN_A_LAYER or is_hooked(module)):
            return module
        # A parametrisation is honoured, since it runs whenever the weight is read.
        if module._modules and "parametrizations" not in module._modules:
            ignored = _first_ignored(module, in_layer or isinstance(module, Layer))
            if ignored is not None:
                return ignored
    return None
