"""The spaces that simply list their subnets."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from ..errors import SubnetError
from ..types import Record
from .architecture import Architecture
from .space import Space
from .subnet import Subnet, shared_sizes


class ListedSpace(Space):
    """A space of exactly the given subnets, ordered by size."""

    def __init__(self, subnets: Iterable[Architecture]) -> None:
        self._subnets = tuple(sorted(dict.fromkeys(subnets), key=attrgetter("approx_work")))
        if not self._subnets:
            raise SubnetError("a search space needs at least 1 subnet, not 0")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedSpace) and self._subnets == other._subnets

    def __hash__(self) -> int:
        return hash(self._subnets)

    def __iter__(self) -> Iterator[Architecture]:
        return iter(self._subnets)

    def __repr__(self) -> str:
        return f"SearchSpace.of({list(self._subnets)})"

    @property
    def size(self) -> int:
        return len(self._subnets)

    def to_dict(self) -> Record:
        return {"subnets": [subnet.to_dict() for subnet in self._subnets]}

    def sample(self, rng: random.Random) -> Architecture:
        return rng.choice(self._subnets)

    def extremes(self) -> list[Architecture]:
        return list(self._subnets)

    @property
    def smallest(self) -> Architecture:
        return self._subnets[0]

    @property
    def largest(self) -> Architecture:
        return self._subnets[-1]


def quarters(size: int, first: int) -> Sequence[int]:
    return [-(-size * quarter // 4) for quarter in range(first, 5)]


def dynabert_space(supernet: Subnet) -> Space:
    """DynaBERT's grid (Hou et al., 2020): quarters of the heads with the FFN, and of the depth."""
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    return ListedSpace(
        Subnet(
            hidden_size=supernet.hidden_size,
            num_heads=[count] * depth,
            ffn_sizes=[size] * depth,
            head_sizes=[head_size] * depth,
            layers=[i * supernet.num_layers // depth for i in range(depth)],
        )
        for depth in quarters(supernet.num_layers, 2)
        for count, size in zip(quarters(heads, 1), quarters(ffn_size, 1), strict=True)
    )


def _from_first_to_last(layers: int, depth: int) -> list[int]:
    """Spreads `depth` layers evenly. A fine-tuned head has learned to read the last layer, and
    ModernBERT needs its first."""
    if depth == 1:
        return [0]
    return [(layers - 1) - (layers - 1) * i // (depth - 1) for i in reversed(range(depth))]


def stock_space(
    supernet: Subnet,
    nearest_ffn_size: Callable[[int, int], int] = lambda hidden_size, wanted: wanted,
    nearest_layers: Callable[[Sequence[int]], list[int]] = sorted,
    refused_width: int | None = None,
) -> Space:
    """The shapes that transformers' own classes have: layers alike, whose heads fill the width."""
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    layers = {
        depth: nearest_layers(_from_first_to_last(supernet.num_layers, depth))
        for depth in quarters(supernet.num_layers, 2)
    }
    return ListedSpace(
        Subnet(
            hidden_size=count * head_size,
            num_heads=[count] * depth,
            ffn_sizes=[nearest_ffn_size(count * head_size, size)] * depth,
            layers=layers[depth],
        )
        for depth in layers
        for count in quarters(heads, 2)
        if count * head_size != refused_width
        for size in quarters(ffn_size, 1)
    )
