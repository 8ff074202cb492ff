"""The spaces of Llama-style models, whose query heads come in groups."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ..errors import InputError
from ..types import Record
from .architecture import Architecture, checked_layer_order, whole_number
from .listed import ListedSpace
from .space import Pick, Space
from .subnet import Subnet, shared_sizes

_CHOICES = ("hidden_sizes", "key_heads", "group_sizes", "ffn_sizes", "num_layers")
_BLOCK = 32  # llama.cpp quantises rows in runs of this length


@dataclass(frozen=True)
class GroupedSpace(Space):
    """The choices for a subnet's hidden size and depth, and for each layer's key heads, query heads
    for each of those, and FFN size. A subnet has the first layers of `layer_order`."""

    hidden_sizes: Sequence[int]
    key_heads: Sequence[int]
    group_sizes: Sequence[int]
    ffn_sizes: Sequence[int]
    num_layers: Sequence[int]
    head_size: int
    layer_order: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._sort_choices(_CHOICES)
        object.__setattr__(self, "head_size", whole_number("head_size", self.head_size))
        depth = self.num_layers[-1]
        order = range(depth) if self.layer_order is None else self.layer_order
        object.__setattr__(self, "layer_order", checked_layer_order(order, depth))

    def to_dict(self) -> Record:
        lists = {name: list(getattr(self, name)) for name in (*_CHOICES, "layer_order")}
        return lists | {"head_size": self.head_size}

    def assemble(self, pick: Pick) -> Subnet:
        def layer(n: int) -> tuple[int, int, int]:
            keys = pick(("key_heads", n), self.key_heads)
            size = pick(("num_heads", n), [keys * size for size in self.group_sizes]) // keys
            return keys, size, pick(("ffn_sizes", n), self.ffn_sizes)

        hidden = pick(("hidden_size", None), self.hidden_sizes)
        return self.subnet(hidden, [*map(layer, range(pick(("num_heads", None), self.num_layers)))])

    @property
    def size(self) -> int:
        return len(self.hidden_sizes) * sum(len(self.layer_choices()) ** n for n in self.num_layers)

    def __iter__(self) -> Iterator[Subnet]:
        for hidden, depth in itertools.product(self.hidden_sizes, self.num_layers):
            for layers in itertools.product(self.layer_choices(), repeat=depth):
                yield self.subnet(hidden, layers)

    def extremes(self) -> list[Architecture]:
        depth, options = self.num_layers[-1], self.layer_choices()
        shapes = [(self.hidden_sizes[-1], layer) for layer in options]
        shapes += [(hidden, options[0]) for hidden in self.hidden_sizes[:-1]]
        return [self.subnet(hidden, [layer] * depth) for hidden, layer in shapes]

    def layer_choices(self) -> list[tuple[int, ...]]:
        return [*itertools.product(self.key_heads, self.group_sizes, self.ffn_sizes)]

    def subnet(self, hidden: int, layers: Sequence[Sequence[int]]) -> Subnet:
        """Builds a subnet from each layer's key heads, group size and FFN size."""
        assert self.layer_order is not None
        keys, _, ffn_sizes = zip(*layers, strict=True)
        heads = [count * size for count, size, _ in layers]
        head_sizes, kept = [self.head_size] * len(layers), self.layer_order[: len(layers)]
        return Subnet(hidden, heads, ffn_sizes, head_sizes, layers=sorted(kept), key_heads=keys)


class Traits(NamedTuple):
    """What a model says of its named spaces, beside its shape."""

    layer_order: Sequence[int] | None = None
    cuts_channels: bool = False  # only rotated ones can be spared
    heads_fill_width: bool = False  # as some servers need
    nearest_layers: Callable[[Sequence[int]], list[int]] = sorted  # in a pattern that they know


def usual_layer_order(depth: int) -> list[int]:
    """The layers by their likely importance. Unmeasured, those just before the last matter least.
    Without the last, a classifier's token may hold nothing of the text."""
    return [*dict.fromkeys([0, depth - 1, *range(depth)])]


def _eighths(size: int, first: int, step: int = 1) -> list[int]:
    return [min(-(-size * eighth // (8 * step)) * step, size) for eighth in range(first, 9)]


def named_space(name: str, supernet: Subnet, traits: Traits) -> Space:
    (heads, head_size, ffn_size, group), depth = shared_sizes(supernet), supernet.num_layers
    if name not in ("default", "default-limited", "stock"):
        raise InputError(f"a Llama-style model has no space {name}; choose stock or default")
    hidden = supernet.hidden_size
    # The smallest choices, in eighths.
    least, least_heads, least_ffn = (7, 6, 6) if name == "default-limited" else (6, 4, 3)
    space = GroupedSpace(
        hidden_sizes=_eighths(hidden, least, step=_BLOCK) if traits.cuts_channels else [hidden],
        key_heads=_eighths(heads // group, least_heads)[::2],
        group_sizes=_eighths(group, least_heads)[::2],
        ffn_sizes=_eighths(ffn_size, least_ffn, step=_BLOCK),
        num_layers=_eighths(depth, least),
        head_size=head_size,
        layer_order=traits.layer_order or usual_layer_order(depth),
    )
    return _stock(space, supernet, traits) if name == "stock" else space


def _stock(space: GroupedSpace, supernet: Subnet, traits: Traits) -> Space:
    """The shapes that both transformers and llama.cpp load: layers alike, whose heads divide the
    hidden size."""
    subnets = [supernet]
    for (keys, size, ffn_size), depth in itertools.product(space.layer_choices(), space.num_layers):
        width = keys * size * space.head_size
        for hidden in [width] if traits.heads_fill_width else space.hidden_sizes:
            is_in_range = space.hidden_sizes[0] <= hidden <= supernet.hidden_size
            if is_in_range and hidden % (keys * size) == 0:
                subnets.append(space.subnet(hidden, [(keys, size, ffn_size)] * depth))
    layers = cache(traits.nearest_layers)
    subnets = [replace(x, layers=layers(x.layers or range(x.num_layers))) for x in subnets]
    return ListedSpace(subnets)
