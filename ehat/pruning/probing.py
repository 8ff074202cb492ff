"""Runs a model's layers op by op, and shows what passes through each sublayer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..models.layers.layer import NO_EXTRAS, Layer, LayerExtras
from ..models.layers.packing import Tokens
from ..models.layers.sizes import LayerSizes, ModelSizes
from ..models.supernet import Supernet
from ..types import Batch


class SublayerActivations(NamedTuple):
    """A sublayer's packed rows. It adds `change`, its last projection of `inner`, to `stream`."""

    stream: Tensor
    inner: Tensor
    change: Tensor


@contextmanager
def probed(model: Supernet) -> Iterator[list[SublayerActivations]]:
    """Yields a list that each forward pass fills. Gradients reach its tensors, but no parameter."""
    seen: list[SublayerActivations] = []

    def forward(
        layer: Layer, x: Tensor, size: LayerSizes, tokens: Tokens, extras: LayerExtras = NO_EXTRAS
    ) -> Tensor:
        for sublayer in layer.sublayers(size, tokens._replace(read=None), extras):
            inner = sublayer.inner(sublayer.norm_before(x.requires_grad_()))
            seen.append(SublayerActivations(x, inner, change := sublayer.out(inner)))
            x = sublayer.add(x, change)
        return x if tokens.read is None else tokens.read.take(x)

    trained, was_training = [p for p in model.parameters() if p.requires_grad], model.training
    try:
        model.eval().requires_grad_(False)
        for layer in model.blocks():
            vars(layer)["forward"] = partial(forward, layer)
        yield seen
    finally:
        for layer in model.blocks():
            vars(layer).pop("forward", None)
        for parameter in trained:
            parameter.requires_grad_()
        model.train(was_training)


class _Entered(Exception):
    """Ends a forward pass at the first layer, and carries that layer's input."""


class FirstInput(NamedTuple):
    x: Tensor
    tokens: Tokens
    extras: LayerExtras = NO_EXTRAS


def first_input(model: Supernet, batch: Batch, sizes: ModelSizes, stack: int = 0) -> FirstInput:
    """What a stack's first layer gets. Only the head knows which of a batch's tokens those are."""

    def stop(_: Layer, arguments: tuple[Any, ...]) -> None:
        x, _, tokens, *extras = arguments
        raise _Entered(FirstInput(x, tokens._replace(read=None), *extras))

    with model.stacks[stack].blocks[0].register_forward_pre_hook(stop):
        try:
            model(**batch, subnet=sizes)
        except _Entered as entered:
            return entered.args[0]
    raise AssertionError("no layer ran")
