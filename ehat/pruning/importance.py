"""Orders heads, neurons and hidden channels by importance, so that subnets keep the best ones."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.layers.parts import LINEARS, find, owner
from ..models.single_stack import SingleStackSupernet
from ..models.supernet import CHANNELS_KEY, Supernet
from ..spaces import Space, Subnet

_Place = tuple[Tensor, int]  # a parameter, and one of its dimensions


class Reordering(NamedTuple):
    """Permutations of a model's parameters, under which the full model's output stays the same."""

    moves: list[tuple[str, int, Tensor]]  # a parameter's name, a dimension and its new order
    channels: list[int] | None = None  # where each hidden channel first was, if they move

    def apply(self, model: Supernet) -> None:
        """Permutes the parameters in place, since graphs hold addresses."""
        for name, dim, order in self.moves:
            weight = model.get_parameter(name).detach()
            weight.copy_(weight.index_select(dim, order.to(weight.device)))
        if self.channels is not None:
            setattr(model.config, CHANNELS_KEY, self.channels)


def cuts_channels(model: Supernet, space: Space) -> bool:
    """Whether subnets keep their heads whole, but only the leading hidden channels."""
    full, smallest = model.full_subnet, space.smallest
    if not isinstance(full, Subnet) or not isinstance(smallest, Subnet):
        return False
    sizes = full.layer_head_sizes()
    subnets = (subnet for subnet in space.extremes() if isinstance(subnet, Subnet))
    shapes = (shape for subnet in subnets for shape in subnet.layer_shapes())
    is_whole = all(s.attention_width == s.num_heads * sizes[s.layer] for s in shapes)
    return is_whole and smallest.hidden_size < full.hidden_size


def check_has_all_sublayers(model: Supernet) -> None:
    if any(0 in layer.units for layer in model.blocks()):
        raise InputError("this model lacks some sublayers; order the one that it was cut from")


def order_by_importance(
    model: Supernet, losses: Iterable[Tensor], with_channels: bool = False
) -> Reordering:
    """Orders by first-order Taylor importance, or how much removing a unit would change each loss:
    the size of weight times gradient, summed over its outgoing weights or a channel's norms."""
    check_has_all_sublayers(model)
    sublayers = [sublayer for layer in model.blocks() for sublayer in layer.weights()]
    units = [count for layer in model.blocks() for count in layer.units]
    outgoing = [sublayer.projections[-1] for sublayer in sublayers]
    scores = [last.weight.new_zeros(count) for last, count in zip(outgoing, units, strict=True)]
    norms = [[*sublayer.norm.parameters()] for sublayer in sublayers if with_channels]
    gates: list[Tensor] = [x for norm in norms for x in norm]
    by_channel = torch.zeros_like(gates[0]) if gates else torch.zeros(0)
    for loss in losses:
        grads = torch.autograd.grad(loss, [last.weight for last in outgoing] + gates)
        for score, last, grad in zip(scores, outgoing, grads, strict=False):
            by_input = (last.weight.detach() * grad).sum(int(last.transposed))
            score += by_input.view(len(score), -1).sum(1).abs()
        if gates:
            changes = torch.stack(gates).detach() * torch.stack(grads[len(outgoing) :])
            by_channel += changes.unflatten(0, (-1, len(norms[-1]))).sum(1).abs().sum(0)

    return order_by_scores(model, scores, by_channel if gates else None)


def order_by_scores(
    model: Supernet, scores: Sequence[Tensor], by_channel: Tensor | None
) -> Reordering:
    """Orders by each sublayer's scores of its heads or neurons. The highest come first."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    moves = [(names[x], dim, order) for x, dim, order in _unit_moves(model, scores)]
    if by_channel is None or not isinstance(model, SingleStackSupernet):
        return Reordering(moves)
    before = channels_of(model)
    moved = _to_channels(model, [before[place] for place in _ranked(by_channel).tolist()])
    return Reordering(moves + moved.moves, moved.channels)


def _ranked(scores: Tensor) -> Tensor:
    return scores.cpu().argsort(descending=True, stable=True)


def _ranked_in_groups(scores: Tensor, size: int) -> Tensor:
    groups = _ranked((scores := scores.view(-1, size)).sum(1))
    return (groups[:, None] * size + _ranked(scores)[groups]).flatten()


def _group_sizes(model: Supernet) -> list[int]:
    return [n for block in model.blocks() for n in (block.group_size, *[1] * len(block.units[1:]))]


def _self_attentions(model: Supernet) -> list[list[int]]:
    """For each stack, where its self-attentions stand among all sublayers."""
    stacks, count = [], 0
    for stack in model.stacks:
        *starts, count = accumulate((len(layer.units) for layer in stack.blocks), initial=count)
        stacks.append(starts)
    return stacks


def unit_orders(model: Supernet, scores: Sequence[Tensor]) -> list[Tensor]:
    """Each sublayer's heads or neurons, the best first. Heads that share a bias across layers get
    one order. With ALiBi, whose slopes follow a head's place, they stay."""
    orders = [*map(_ranked_in_groups, scores, _group_sizes(model))]
    for stack, places in zip(model.stacks, _self_attentions(model), strict=True):
        heads = [scores[place] for place in places]
        moves_together = stack.head_bias is not None and len({*map(len, heads)}) == 1
        for place in places if stack.has_relative_bias else ():
            orders[place] = torch.arange(len(scores[place]))
            if moves_together:
                orders[place] = _ranked(sum(x / x.sum().clamp(min=1e-30) for x in heads))  # type: ignore[arg-type]
    return orders


def _unit_moves(model: Supernet, scores: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, Tensor]]:
    sublayers = [sublayer for layer in model.blocks() for sublayer in layer.weights()]
    sizes, orders = _group_sizes(model), unit_orders(model, scores)
    for stack, (first, *_) in zip(model.stacks, _self_attentions(model), strict=True):
        if (table := stack.head_bias) is not None and len(orders[first]) == table.size(1):
            yield table, 1, orders[first]
    for place, ranking in enumerate(orders):
        if ranking.equal(torch.arange(len(ranking))):
            continue
        *firsts, last = sublayers[place].projections
        inputs = int(not last.transposed)
        channels = torch.arange(last.weight.size(inputs)).view(len(ranking), -1)
        yield last.weight, inputs, channels[ranking].flatten()
        for number, (weight, bias, _, transposed) in enumerate(firsts):
            size = sizes[place] if number else 1  # keys and values follow their group
            order = channels[ranking[::size] // size].flatten()
            for tensor, dim in [(weight, int(transposed))] + ([] if bias is None else [(bias, 0)]):
                yield owner(tensor), dim, _within_owner(tensor, dim, order)


def _within_owner(x: Tensor, dim: int, order: Tensor) -> Tensor:
    """The order of the parameter that `x` is a run of. Stacked parts of `x` are ordered alike."""
    parameter = owner(x)
    first = (x.storage_offset() - parameter.storage_offset()) // parameter.stride(dim)
    whole = torch.arange(parameter.size(dim))
    parts = whole[first : first + x.size(dim)].view(-1, len(order))
    parts.copy_(parts[:, order])
    return whole


def channels_of(model: Supernet) -> list[int]:
    return getattr(model.config, CHANNELS_KEY, None) or [*range(model.config.hidden_size)]


def has_same_channels(first: Supernet, second: Supernet) -> bool:
    return channels_of(first) == channels_of(second)


def match_channels(teacher: SingleStackSupernet, student: Supernet) -> None:
    """Puts the teacher's hidden channels in the student's order."""
    if not has_same_channels(teacher, student):
        _to_channels(teacher, channels_of(student)).apply(teacher)


def _to_channels(model: SingleStackSupernet, channels: list[int]) -> Reordering:
    """Puts the hidden channels in this order, which counts them as they first were."""
    order = torch.tensor(channels_of(model)).argsort()[channels]
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    places = *_backbone_channels(model), *model.head_channels()
    return Reordering(
        [(names[x], dim, _within_owner(x, dim, order)) for x, dim in places], channels
    )


def _backbone_channels(model: SingleStackSupernet) -> Iterator[_Place]:
    backbone, table = model.backbone, model.family.layer
    yield from backbone.embedding_channels()
    yield from ((x, 0) for norm in backbone.stream_norms() for x in norm.parameters())
    for layer in backbone.blocks:
        yield from ((x.scale, 0) for x in layer.weights() if x.scale is not None)
        for name, linear in table.linears.items():
            module = find(layer, linear.path)
            outputs = int(not isinstance(module, nn.Linear))  # GPT-2's are transposed
            if LINEARS[name].outputs != "hidden":
                yield module.weight, 1 - outputs
            else:
                yield module.weight, outputs
                yield from [] if module.bias is None else [(module.bias, 0)]
