"""The spaces of Llama-style models, whose query heads come in groups."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import InputError
from ..types import Record
from .architecture import Architecture, Gene, checked_layer_order, choices_of, whole_number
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
        for name in _CHOICES:
            choices = choices_of(name, getattr(self, name), is_depth=name == "num_layers")
            object.__setattr__(self, name, choices)
        object.__setattr__(self, "head_size", whole_number("head_size", self.head_size))
        depth, given = self.num_layers[-1], self.layer_order
        order = checked_layer_order(range(depth) if given is None else given, depth)
        object.__setattr__(self, "layer_order", order)

    def to_dict(self) -> Record:
        lists = {name: list(getattr(self, name)) for name in (*_CHOICES, "layer_order")}
        return lists | {"head_size": self.head_size}

    def sample(self, rng: random.Random) -> Subnet:
        return self.assemble(lambda _, choices: rng.choice(choices))

    def assemble(self, pick: Pick) -> Subnet:
        def layer(n: int) -> tuple[int, int, int]:
            keys = pick(("key_heads", n), self.key_heads)
            heads: Gene = "num_heads", n
            size = pick(heads, [keys * size for size in self.group_sizes]) // keys
            return keys, size, pick(("ffn_sizes", n), self.ffn_sizes)

        hidden = pick(("hidden_size", None), self.hidden_sizes)
        return self.subnet(hidden, [*map(layer, range(pick(("num_heads", None), self.num_layers)))])

    @property
    def size(self) -> int:
        return len(self.hidden_sizes) * sum(len(self.layers()) ** n for n in self.num_layers)

    def __iter__(self) -> Iterator[Subnet]:
        for hidden, depth in itertools.product(self.hidden_sizes, self.num_layers):
            for layers in itertools.product(self.layers(), repeat=depth):
                yield self.subnet(hidden, layers)

    def extremes(self) -> list[Architecture]:
        depth, options = self.num_layers[-1], self.layers()
        shapes = [(self.hidden_sizes[-1], layer) for layer in options]
        shapes += [(hidden, options[0]) for hidden in self.hidden_sizes[:-1]]
        return [self.subnet(hidden, [layer] * depth) for hidden, layer in shapes]

    def _extreme(self, end: int) -> Subnet:
        return self.subnet(self.hidden_sizes[end], [self.layers()[end]] * self.num_layers[end])

    def layers(self) -> list[tuple[int, ...]]:
        return [*itertools.product(self.key_heads, self.group_sizes, self.ffn_sizes)]

    def subnet(self, hidden: int, layers: Sequence[Sequence[int]]) -> Subnet:
        """From each layer's key heads, group size and FFN size."""
        assert self.layer_order is not None
        (keys, _, ffn_sizes), depth = zip(*layers, strict=True), len(layers)
        heads, kept = [count * size for count, size, _ in layers], self.layer_order[:depth]
        return Subnet(hidden, heads, ffn_sizes, [self.head_size] * depth, sorted(kept), keys)


class Traits(NamedTuple):
    """What a model says of its named spaces, beside its shape."""

    layer_order: Sequence[int] | None = None
    cuts_channels: bool = False  # only rotated ones can be spared
    heads_fill_width: bool = False  # as some servers need


def usual_layer_order(depth: int) -> list[int]:
    """Unmeasured, the layers just before the last are those that matter least. Without the last, a
    classifier's token may hold nothing of the text."""
    return [*dict.fromkeys([0, depth - 1, *range(depth)])]


def _eighths(size: int, first: int, step: int = 1) -> list[int]:
    return [min(-(-size * eighth // (8 * step)) * step, size) for eighth in range(first, 9)]


def named_space(name: str, supernet: Subnet, traits: Traits) -> Space:
    (heads, head_size, ffn_size, group), depth = shared_sizes(supernet), supernet.num_layers
    if name not in ("default", "default-limited", "stock"):
        raise InputError(f"a Llama-style model has no space {name}; choose stock or default")
    hidden, is_limited = supernet.hidden_size, name == "default-limited"
    space = GroupedSpace(
        _eighths(hidden, 6 + is_limited, _BLOCK) if traits.cuts_channels else [hidden],
        _eighths(heads // group, 6 if is_limited else 4)[::2],
        _eighths(group, 6 if is_limited else 4)[::2],
        _eighths(ffn_size, 6 if is_limited else 3, _BLOCK),
        _eighths(depth, 6 + is_limited),
        head_size,
        traits.layer_order or usual_layer_order(depth),
    )
    return _stock(space, supernet, traits) if name == "stock" else space


def _stock(space: GroupedSpace, supernet: Subnet, traits: Traits) -> Space:
    """The shapes that both transformers and llama.cpp load: layers alike, whose heads divide the
    hidden size."""
    subnets = [supernet]
    for (keys, size, ffn_size), depth in itertools.product(space.layers(), space.num_layers):
        width = keys * size * space.head_size
        for hidden in [width] if traits.heads_fill_width else space.hidden_sizes:
            if (
                hidden % (keys * size) == 0
                and space.hidden_sizes[0] <= hidden <= supernet.hidden_size
            ):
                subnets.append(space.subnet(hidden, [(keys, size, ffn_size)] * depth))
    return ListedSpace(subnets)
