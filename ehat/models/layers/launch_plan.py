"""All of a stack's layers as one call of C++, for scoring and decoding on a CPU."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ehat_kernels import plans

from .hooks import is_plain
from .layer import Layer, LayerExtras
from .packing import Tokens
from .sizes import LayerSizes
from .sublayers import KVCache, describe


class Call(NamedTuple):
    """A layer, and its arguments beside the input."""

    layer: Layer
    size: LayerSizes
    tokens: Tokens
    extras: LayerExtras


def chain_of(x: Tensor, calls: Sequence[Call]) -> plans.Chain | None:
    """The calls as one. It is None if they must be made singly, as for training, hooks or a GPU."""
    if not (kernels := _for_inference(x)) or not all(is_plain(c.layer, Layer) for c in calls):
        return None
    launches = [plans.bind(describe(c.layer.layer_config), c.layer.operands(*c[1:])) for c in calls]
    return plans.Chain.of(kernels, launches)


class PlannedStep:
    """The calls of a decoding step, which serve the next ones too, as a GPU's graph does."""

    def __init__(self, chain: plans.Chain, x: Tensor, first: Call) -> None:
        self._chain, self._shape = chain, x.shape
        self._cos_sin = first.tokens.cos_sin or {}
        self._slots = cast(KVCache, first.extras.cache).slots

    @classmethod
    def of(cls, x: Tensor, calls: Iterable[Call]) -> "PlannedStep | None":
        if not _for_inference(x) or not (chain := chain_of(x, listed := [*calls])):
            return None
        return cls(chain, x, listed[0])

    def __call__(self, x: Tensor, positions: Tensor, slots: Tensor) -> Tensor | None:
        """Runs the layers, or returns None if the calls no longer serve."""
        if x.shape != self._shape or _for_inference(x) is not self._chain.kernels:
            return None
        self._slots.copy_(slots)
        for rotary, cos_sin in self._cos_sin.items():
            cos_sin.copy_(rotary.cos_sin(positions))
        return self._chain(x)


def _for_inference(x: Tensor) -> object:
    return None if torch.is_grad_enabled() else plans.kernels_for(x)
