"""The sets of subnets that training samples from."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import SubnetError
from ..files import PathLike, write_json
from .subnet import MAX_LAYERS, Subnet, whole_number, whole_numbers

CHOICES = ("hidden_sizes", "num_heads", "ffn_sizes", "num_layers")


@dataclass(frozen=True)
class SearchSpace:
    """The choices for a subnet's hidden size and depth, and for each layer's heads and FFN size.

    Heads regroup the hidden size, and so must divide it, unless `head_size` keeps their size.
    """

    hidden_sizes: Sequence[int]
    num_heads: Sequence[int]
    ffn_sizes: Sequence[int]
    num_layers: Sequence[int]
    head_size: int | None = None

    def __post_init__(self) -> None:
        for name in CHOICES:
            choices = tuple(sorted(set(whole_numbers(name, getattr(self, name)))))
            object.__setattr__(self, name, choices)
        if self.head_size is not None:
            object.__setattr__(self, "head_size", whole_number("head_size", self.head_size))
        if self.num_layers[-1] > MAX_LAYERS:
            raise SubnetError(
                f"num_layers has {self.num_layers[-1]}, but the limit is {MAX_LAYERS}"
            )
        for hidden in self.hidden_sizes:
            if not self._heads_for(hidden):
                raise SubnetError(
                    f"none of the head counts {list(self.num_heads)} divides "
                    f"the hidden size {hidden}"
                )

    @staticmethod
    def load(name_or_path: PathLike, supernet: Subnet | None = None) -> "SearchSpace":
        """A named space, or a JSON or YAML file with this class's arguments or with `subnets`.

        Most names derive from `supernet`, a model's `full_subnet`. If it is given, the space is
        checked against it.
        """
        from .catalogue import load_space

        return load_space(name_or_path, supernet)

    @staticmethod
    def of(subnets: Iterable[Subnet]) -> "SearchSpace":
        """The space of exactly these subnets."""
        return ListedSpace(subnets)

    def to_dict(self) -> dict[str, Any]:
        return {name: list(getattr(self, name)) for name in CHOICES} | {"head_size": self.head_size}

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_dict())

    def sample(self, rng: random.Random) -> Subnet:
        """Draws in the order of the original scripts, so that a seed gives their subnet."""
        depth, hidden = rng.choice(self.num_layers), rng.choice(self.hidden_sizes)
        allowed = self._heads_for(hidden)
        heads: list[int] = []
        ffn_sizes: list[int] = []
        while len(ffn_sizes) < depth:
            count, ffn_size = rng.choice(self.num_heads), rng.choice(self.ffn_sizes)
            if count in allowed:
                heads.append(count)
                ffn_sizes.append(ffn_size)
        return self._subnet(hidden, heads, ffn_sizes)

    @property
    def size(self) -> int:
        """The number of subnets."""
        options = [len(self._heads_for(h)) * len(self.ffn_sizes) for h in self.hidden_sizes]
        return sum(count**depth for count in options for depth in self.num_layers)

    def __iter__(self) -> Iterator[Subnet]:
        for hidden, depth in itertools.product(self.hidden_sizes, self.num_layers):
            options = itertools.product(self._heads_for(hidden), self.ffn_sizes)
            for layers in itertools.product(options, repeat=depth):
                yield self._subnet(hidden, *map(list, zip(*layers, strict=True)))

    def sample_distinct(self, count: int, seed: int) -> list[Subnet]:
        """`count` different subnets, or all if there are no more. A larger count adds to them."""
        rng, found = random.Random(seed), dict[Subnet, None]()
        while len(found) < min(count, self.size):
            found[self.sample(rng)] = None
        return list(found)

    @property
    def smallest(self) -> Subnet:
        return self._extreme(0)

    @property
    def largest(self) -> Subnet:
        return self._extreme(-1)

    def extremes(self) -> list[Subnet]:
        """Subnets in which, between them, every layer and every choice occurs."""
        depth = self.num_layers[-1]
        pairs = [(h, a) for h in self.hidden_sizes for a in self._heads_for(h)]
        return [self._subnet(h, [a] * depth, [self.ffn_sizes[-1]] * depth) for h, a in pairs] + [
            self._subnet(pairs[0][0], [pairs[0][1]] * depth, [f] * depth) for f in self.ffn_sizes
        ]

    def check_fits(self, supernet: Subnet) -> None:
        try:
            for subnet in [self.largest, *self.extremes()]:
                subnet.check_fits(supernet)
        except SubnetError as error:
            raise SubnetError(f"the search space does not fit the model: {error}") from None

    def _heads_for(self, hidden: int) -> list[int]:
        return [count for count in self.num_heads if self.head_size or hidden % count == 0]

    def _extreme(self, end: int) -> Subnet:
        hidden, depth = self.hidden_sizes[end], self.num_layers[end]
        heads, ffn_size = self._heads_for(hidden)[end], self.ffn_sizes[end]
        return self._subnet(hidden, [heads] * depth, [ffn_size] * depth)

    def _subnet(self, hidden: int, heads: list[int], ffn_sizes: list[int]) -> Subnet:
        head_sizes = None if self.head_size is None else [self.head_size] * len(heads)
        return Subnet(hidden, heads, ffn_sizes, head_sizes)


class ListedSpace(SearchSpace):
    """Its choices are the values that occur in its subnets, which do not combine freely."""

    _subnets: tuple[Subnet, ...]

    def __init__(self, subnets: Iterable[Subnet]) -> None:
        members = tuple(sorted(dict.fromkeys(subnets), key=_weights))
        if not members:
            raise SubnetError("a search space needs at least 1 subnet, not 0")
        sizes = [([s.hidden_size], s.num_heads, s.ffn_sizes, [s.num_layers]) for s in members]
        for name, values in zip(CHOICES, zip(*sizes, strict=True), strict=True):
            object.__setattr__(self, name, tuple(sorted(set(itertools.chain(*values)))))
        object.__setattr__(self, "_subnets", members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedSpace) and self._subnets == other._subnets

    def __hash__(self) -> int:
        return hash(self._subnets)

    def __iter__(self) -> Iterator[Subnet]:
        return iter(self._subnets)

    def __repr__(self) -> str:
        return f"SearchSpace.of({list(self._subnets)})"

    @property
    def size(self) -> int:
        return len(self._subnets)

    def to_dict(self) -> dict[str, Any]:
        return {"subnets": [subnet.to_dict() for subnet in self._subnets]}

    def sample(self, rng: random.Random) -> Subnet:
        return rng.choice(self._subnets)

    def extremes(self) -> list[Subnet]:
        return list(self._subnets)

    def _extreme(self, end: int) -> Subnet:
        return self._subnets[end]


def _weights(subnet: Subnet) -> int:
    shapes = subnet.layer_shapes()
    return subnet.hidden_size * sum(4 * s.attention_width + 2 * s.ffn_size for s in shapes)
