"""A model's functions from tensors to tensors, and transformers' cache as such tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

Call = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]
Calls = Mapping[str, Call]  # by the entry point's name


class EntryPoint(nn.Module):
    """One function of a model. `axes` names its inputs in order, and the dimensions that vary."""

    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., Sequence[Tensor]],
        axes: dict[str, dict[int, str]],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.model, self._function, self.axes, self.outputs = model, function, axes, outputs
        self.eval()

    def forward(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return self._function(self.model, {name: inputs[name] for name in self.axes})


def filled_cache(keys: Sequence[Tensor], values: Sequence[Tensor]) -> DynamicCache:
    """Filled by hand, since its constructor would copy the past."""
    cache = DynamicCache([(x[:, :, :0], x[:, :, :0]) for x in keys] or None)
    for layer, *pair in zip(cast(list[DynamicLayer], cache.layers), keys, values, strict=True):
        layer.keys, layer.values = pair
    return cache


@functools.cache
def cache_keyword(kind: type[nn.Module]) -> str:
    """Returns the name of the cache's argument, which transformers has changed."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"
