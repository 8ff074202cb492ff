"""Orders each layer's heads and neurons by importance, so that subnets keep the best ones."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .parts import owner
from .supernet import Supernet

Reordering = dict[str, tuple[int, Tensor]]
"""For a parameter's name, a dimension and its new order. The full model's output stays the same."""


def order_by_importance(model: Supernet, losses: Iterable[Tensor]) -> Reordering:
    """A unit's importance is how much removing it would change each loss, to first order: the
    size of weight times gradient, summed over its outgoing weights."""
    sublayers = [sublayer for layer in model.blocks() for sublayer in layer.weights()]
    units = [count for layer in model.blocks() for count in layer.units]
    outgoing = [sublayer.projections[-1] for sublayer in sublayers]
    scores = [last.weight.new_zeros(count) for last, count in zip(outgoing, units, strict=True)]
    for loss in losses:
        grads = torch.autograd.grad(loss, [last.weight for last in outgoing])
        for score, last, grad in zip(scores, outgoing, grads, strict=True):
            by_channel = (last.weight.detach() * grad).sum(int(last.transposed))
            score += by_channel.view(len(score), -1).sum(1).abs()

    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    reordering: Reordering = {}
    for sublayer, last, score in zip(sublayers, outgoing, scores, strict=True):
        inputs = int(not last.transposed)
        channels = torch.arange(last.weight.size(inputs)).view(len(score), -1)
        order = channels[score.cpu().argsort(descending=True, stable=True)].flatten()
        reordering[names[last.weight]] = inputs, order
        for weight, bias, _, transposed in sublayer.projections[:-1]:
            for tensor, dim in [(weight, int(transposed))] + ([] if bias is None else [(bias, 0)]):
                parameter = owner(tensor)  # of stacked parts, each is ordered alike
                starts = range(0, parameter.size(dim), len(order))
                reordering[names[parameter]] = dim, torch.cat([order + start for start in starts])
    return reordering
