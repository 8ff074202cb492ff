"""The sets of subnets that training samples from."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import SubnetError
from ..storage.files import PathLike
from ..types import Record
from .architecture import Architecture, checked_layer_order, choices_of, whole_number
from .space import ListedSpace, Pick, Space
from .subnet import Subnet

CHOICES = ("hidden_sizes", "num_heads", "ffn_sizes", "num_layers")


@dataclass(frozen=True)
class SearchSpace(Space):
    """The choices for a subnet's hidden size and depth, and for each layer's heads and FFN size.

    Heads regroup the hidden size, and so must divide it, unless `head_size` keeps their size. A
    subnet has the first layers of `layer_order`, which by default is the model's own.
    """

    hidden_sizes: Sequence[int]
    num_heads: Sequence[int]
    ffn_sizes: Sequence[int]
    num_layers: Sequence[int]
    head_size: int | None = None
    layer_order: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in CHOICES:
            choices = choices_of(name, getattr(self, name), is_depth=name == "num_layers")
            object.__setattr__(self, name, choices)
        if self.head_size is not None:
            object.__setattr__(self, "head_size", whole_number("head_size", self.head_size))
        if self.layer_order is not None:
            order = checked_layer_order(self.layer_order, self.num_layers[-1])
            object.__setattr__(self, "layer_order", order)
        for hidden in self.hidden_sizes:
            if not self._heads_for(hidden):
                raise SubnetError(
                    f"none of the head counts {list(self.num_heads)} divides "
                    f"the hidden size {hidden}"
                )

    @staticmethod
    def load(name_or_path: PathLike, supernet: Architecture | None = None) -> Space:
        """A named space, or a JSON or YAML file with this class's arguments or with `subnets`.

        Most names derive from `supernet`, a model's `full_subnet`. If it is given, the space is
        checked against it.
        """
        from .catalogue import load_space

        return load_space(name_or_path, supernet)

    @staticmethod
    def of(subnets: Iterable[Architecture]) -> Space:
        """The space of exactly these subnets."""
        return ListedSpace(subnets)

    def to_dict(self) -> Record:
        lists: Record = {name: list(getattr(self, name)) for name in CHOICES}
        order = {"layer_order": list(self.layer_order)} if self.layer_order else {}
        return lists | {"head_size": self.head_size} | order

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

    def assemble(self, pick: Pick) -> Subnet:
        hidden = pick(("hidden_size", None), self.hidden_sizes)
        layers = range(pick(("num_heads", None), self.num_layers))
        heads = [pick(("num_heads", layer), self._heads_for(hidden)) for layer in layers]
        return self._subnet(hidden, heads, [pick(("ffn_sizes", n), self.ffn_sizes) for n in layers])

    @property
    def size(self) -> int:
        options = [len(self._heads_for(h)) * len(self.ffn_sizes) for h in self.hidden_sizes]
        return sum(count**depth for count in options for depth in self.num_layers)

    def __iter__(self) -> Iterator[Subnet]:
        for hidden, depth in itertools.product(self.hidden_sizes, self.num_layers):
            options = itertools.product(self._heads_for(hidden), self.ffn_sizes)
            for layers in itertools.product(options, repeat=depth):
                yield self._subnet(hidden, *map(list, zip(*layers, strict=True)))

    def extremes(self) -> list[Architecture]:
        depth = self.num_layers[-1]
        pairs = [(h, a) for h in self.hidden_sizes for a in self._heads_for(h)]
        shapes = [(*pair, self.ffn_sizes[-1]) for pair in pairs]
        shapes += [(*pairs[0], size) for size in self.ffn_sizes]
        return [self._subnet(h, [a] * depth, [f] * depth) for h, a, f in shapes]

    def _heads_for(self, hidden: int) -> list[int]:
        return [count for count in self.num_heads if self.head_size or hidden % count == 0]

    def _extreme(self, end: int) -> Subnet:
        hidden, depth = self.hidden_sizes[end], self.num_layers[end]
        heads, ffn_size = self._heads_for(hidden)[end], self.ffn_sizes[end]
        return self._subnet(hidden, [heads] * depth, [ffn_size] * depth)

    def _subnet(self, hidden: int, heads: list[int], ffn_sizes: list[int]) -> Subnet:
        head_sizes = None if self.head_size is None else [self.head_size] * len(heads)
        layers = sorted(self.layer_order[: len(heads)]) if self.layer_order else None
        return Subnet(hidden, heads, ffn_sizes, head_sizes, layers)
