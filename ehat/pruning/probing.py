"""Runs a model's layers op by op, and shows what passes through each sublayer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..models.layers.layer import Layer
from ..models.layers.packing import Tokens
from ..models.layers.sizes import LayerSizes, Sizes
from ..models.single_stack import SingleStackSupernet
from ..types import Batch


class SublayerActivations(NamedTuple):
    """A sublayer's packed rows. It adds `change`, its last projection of `inner`, to `stream`."""

    stream: Tensor
    inner: Tensor
    change: Tensor


@contextmanager
def probed(model: SingleStackSupernet) -> Iterator[list[SublayerActivations]]:
    """Yields a list that each forward pass fills. Gradients reach its tensors, but no parameter."""
    seen: list[SublayerActivations] = []

    def forward(layer: Layer, x: Tensor, size: LayerSizes, tokens: Tokens) -> Tensor:
        for sublayer in layer.sublayers(size, tokens._replace(read=None)):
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


def first_input(model: SingleStackSupernet, batch: Batch, sizes: Sizes) -> tuple[Tensor, Tokens]:
    """What the first layer gets. Only the head knows which of a batch's tokens those are."""

    def stop(_: Layer, arguments: tuple[Tensor, LayerSizes, Tokens]) -> None:
        raise _Entered(arguments[0], arguments[2]._replace(read=None))

    with model.blocks()[0].register_forward_pre_hook(stop):
        try:
            model(**batch, subnet=sizes)
        except _Entered as entered:
            return entered.args[0], entered.args[1]
    raise AssertionError("no layer ran")
