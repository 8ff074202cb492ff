"""Runs a model's layers op by op, and shows what passes through each sublayer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor

from .layer import Layer
from .packing import Tokens
from .sizes import LayerSizes
from .stack import StackSupernet


class Passage(NamedTuple):
    """Packed rows. The sublayer adds `change`, its last projection of `inner`, to the `stream`."""

    stream: Tensor
    inner: Tensor
    change: Tensor


@contextmanager
def probed(model: StackSupernet) -> Iterator[list[Passage]]:
    """Each forward pass appends to the list. Gradients reach what it holds, but no parameter."""
    passages: list[Passage] = []

    def forward(layer: Layer, x: Tensor, size: LayerSizes, tokens: Tokens) -> Tensor:
        for sublayer in layer.sublayers(size, tokens._replace(read=None)):
            inner = sublayer.inner(sublayer.norm_before(x.requires_grad_()))
            passages.append(Passage(x, inner, change := sublayer.out(inner)))
            x = sublayer.add(x, change)
        return x if tokens.read is None else tokens.read.take(x)

    trained, was_training = [p for p in model.parameters() if p.requires_grad], model.training
    try:
        model.eval().requires_grad_(False)
        for layer in model.blocks():
            vars(layer)["forward"] = partial(forward, layer)
        yield passages
    finally:
        for layer in model.blocks():
            vars(layer).pop("forward", None)
        for parameter in trained:
            parameter.requires_grad_()
        model.train(was_training)
