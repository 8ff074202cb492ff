"""The shapes that compression chooses among: some of the layers, all alike, at the full width."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ..models.stack import StackSupernet
from ..spaces import Subnet
from ..spaces.subnet import shared_sizes

_FFN_STEPS = 48
_BLOCK = 32  # llama.cpp quantises rows in runs of this length

Item = TypeVar("Item")
Fits = Callable[[Subnet], bool]


class Outline(NamedTuple):
    """A shape without its FFN size, which is the fine knob that meets a latency."""

    layers: tuple[int, ...]
    key_heads: int


class Shapes:
    """Without `any_shape` they keep all heads, as transformers' own classes need."""

    def __init__(self, model: StackSupernet, any_shape: bool) -> None:
        self.full = full = model.full_subnet
        advice = "compress the model that it was cut from"
        heads, self._head_size, ffn_size, self._group = shared_sizes(full, advice)
        keys = heads // self._group
        step = max(ffn_size // (_FFN_STEPS * _BLOCK), 1) * _BLOCK if ffn_size >= 8 * _BLOCK else 8
        is_free = any_shape or model.family.ffn_size is not None
        self.ffn_sizes = [
            size for size in range(step, ffn_size, step) if is_free and 8 * size >= ffn_size
        ]
        self.ffn_sizes.append(ffn_size)
        self.key_heads = sorted(
            {-(-keys * quarters // 4) for quarters in range(2 if any_shape else 4, 5)}
        )
        self.depths = range(-(-full.num_layers // 4), full.num_layers + 1)

    def subnet(self, outline: Outline, ffn_size: int) -> Subnet:
        (layers, keys), depth = outline, len(outline.layers)
        lists = ([size] * depth for size in (keys * self._group, ffn_size, self._head_size))
        return Subnet(self.full.hidden_size, *lists, layers, [keys] * depth)  # type: ignore[call-arg]

    def outline_of(self, subnet: Subnet) -> Outline:
        layers = tuple(shape.layer for shape in subnet.layer_shapes())
        return Outline(layers, subnet.num_heads[0] // self._group)

    def outlines(
        self, order: Sequence[int], depths: Iterable[int] | None = None
    ) -> Iterator[Outline]:
        """Each has the first layers of the `order`."""
        for depth in self.depths if depths is None else depths:
            for keys in self.key_heads if depth <= len(order) else ():
                yield Outline(tuple(sorted(order[:depth])), keys)

    def widest(self, outline: Outline, fits: Fits) -> Subnet | None:
        subnets = (self.subnet(outline, size) for size in reversed(self.ffn_sizes))
        return next(filter(fits, subnets), None)

    def at_the_limit(self, outlines: Iterable[Outline], fits: Fits) -> list[Subnet]:
        """Without those that are only a part of another."""
        found = [own for outline in outlines if (own := self.widest(outline, fits))]
        return [own for own in found if not any(self._is_part(own, other) for other in found)]

    def anchors(self) -> list[Subnet]:
        """Those that a latency model is fitted to, from the smallest to the source."""
        found = []
        for row, depth in enumerate(spread(self.depths, 3)):
            for column, size in enumerate(spread(self.ffn_sizes, 3)):
                ends = [self.key_heads[0], self.key_heads[-1]]
                for keys in ends if (row + column) % 2 == 0 else ends[1:]:
                    found.append(self.subnet(Outline(tuple(range(depth)), keys), size))
        return sorted(dict.fromkeys([*found, self.full]), key=lambda own: own.bulk)

    def _is_part(self, own: Subnet, other: Subnet) -> bool:
        mine, theirs = ((x.num_layers, x.num_heads[0], x.ffn_sizes[0]) for x in (own, other))
        return mine != theirs and all(a <= b for a, b in zip(mine, theirs, strict=True))


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most so many, evenly from the first to the last."""
    places = {round(i * (len(items) - 1) / (count - 1)) for i in range(count)} if items else ()
    return [items[place] for place in sorted(places)]
