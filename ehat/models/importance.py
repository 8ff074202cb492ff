"""Orders each layer's heads and neurons by importance, so that subnets keep the best ones."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .supernet import Supernet

Reordering = dict[str, tuple[int, Tensor]]
"""For a parameter's name, a dimension and its new order. The full model's output stays the same."""


def order_by_importance(model: Supernet, losses: Iterable[Tensor]) -> Reordering:
    """A unit's importance is how much removing it would change each loss, to first order: the
    size of weight times gradient, summed over its outgoing weights."""
    sublayers = [sublayer for block in model.body.blocks for sublayer in block.sublayers()]
    outgoing = [sublayer.linears[-1].weight for sublayer in sublayers]
    shapes = model.full_subnet.layer_shapes()
    units = [count for shape in shapes for count in (shape.num_heads, shape.ffn_size)]
    scores = [weight.new_zeros(count) for weight, count in zip(outgoing, units, strict=True)]
    for loss in losses:
        grads = torch.autograd.grad(loss, outgoing)
        for score, weight, grad in zip(scores, outgoing, grads, strict=True):
            score += (weight.detach() * grad).sum(0).view(len(score), -1).sum(1).abs()

    names = {parameter: name for name, parameter in model.named_parameters()}
    reordering: Reordering = {}
    for sublayer, weight, score in zip(sublayers, outgoing, scores, strict=True):
        channels = torch.arange(weight.size(1)).view(len(score), -1)
        order = channels[score.cpu().argsort(descending=True, stable=True)].flatten()
        reordering[names[weight]] = 1, order
        for linear in sublayer.linears[:-1]:
            reordering |= {names[parameter]: (0, order) for parameter in linear.parameters()}
    return reordering
