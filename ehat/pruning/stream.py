"""Runs a stack on many batches, one sublayer at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..models.layers.parts import Weights
from ..models.layers.sizes import Sizes
from ..models.supernet import Supernet
from ..spaces import Subnet
from ..spaces.architecture import Place
from ..types import Batch
from .probing import first_input


class Stream:
    """A model's residual stream for each batch, which advances one sublayer at a time."""

    def __init__(
        self,
        model: Supernet,
        batches: Sequence[Batch],
        stack: int,
        resolution: int | None = None,
        in_bf16: bool = False,
    ) -> None:
        self._autocast = partial(torch.autocast, model.device.type, torch.bfloat16, in_bf16)
        self._stack, self._pre_norm, whole = model.stacks[stack], model.pre_norm, model.full_subnet
        whole = replace(whole, resolution=resolution) if isinstance(whole, Subnet) else whole
        sizes = model.sizes_of(whole, with_dropout=False)
        self._sizes = sizes if isinstance(sizes, Sizes) else sizes[stack]
        self._inputs = [first_input(model, batch, sizes, stack) for batch in batches]
        self.x, self._is_past_first_layer = [x for x, _, _ in self._inputs], False

    def _leave_first_layer(self) -> None:
        steps = (tokens.after_first_layer for _, tokens, _ in self._inputs)
        self.x = [step(x) if step else x for step, x in zip(steps, self.x, strict=True)]
        self._is_past_first_layer = True

    def enter(self, place: Place, weights: list[Weights] | None = None) -> list[Tensor]:
        """Begins the sublayer at this place, and returns what it reads."""
        if place.layer and not self._is_past_first_layer:
            self._leave_first_layer()
        self.bind(place, weights)
        self.seen = [sub.norm_before(x) for sub, x in zip(self._sublayers, self.x, strict=True)]
        return self.seen

    def bind(self, place: Place, weights: list[Weights] | None) -> None:
        """Reads the sublayer's weights, of which it may hold copies."""
        block, size = self._stack.blocks[place.layer], self._sizes.layers[place.layer]
        number = sum(map(bool, block.units[: place.sublayer]))  # among those that run
        self._sublayers = [
            block.sublayers(size, tokens, extras._replace(weights=weights))[number]
            for _, tokens, extras in self._inputs
        ]

    def widen(self) -> list[Tensor]:
        """What its last projection reads."""
        pairs = zip(self._sublayers, self.seen, strict=True)
        with self._autocast():
            self._inners = [sub.inner(x).to(x.dtype) for sub, x in pairs]
        return self._inners

    def project(self) -> list[Tensor]:
        """The stream with the sublayer's change, before any norm of that sum."""
        pairs = zip(self._sublayers, self._inners, strict=True)
        with self._autocast():
            self.changes = [sub.out(x).to(x.dtype) for sub, x in pairs]
        if self._pre_norm:
            return self._added()
        return [x + change for x, change in zip(self.x, self.changes, strict=True)]

    def leave(self) -> None:
        self.x = self._added()
        del self._inners, self.changes, self.seen

    def _added(self) -> list[Tensor]:
        parts = zip(self._sublayers, self.x, self.changes, strict=True)
        return [sublayer.add(x, change) for sublayer, x, change in parts]

    def finished(self) -> list[Tensor]:
        return [self._stack.finish(x, self._sizes.hidden_size) for x in self.x]
