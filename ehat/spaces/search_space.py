"""The sets of subnets that training samples from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import InputError, SubnetError
from ..files import PathLike, read_settings, write_json
from .subnet import MAX_LAYERS, Subnet, whole_number, whole_numbers

NAMES = ("default", "ehat", "ehat-limited", "full")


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
        for name in _CHOICES:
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

    @classmethod
    def load(cls, name_or_path: PathLike, supernet: Subnet | None = None) -> "SearchSpace":
        """A named space, or a JSON or YAML file whose keys are this class's arguments.

        `default` and `full` derive from `supernet`, a model's `full_subnet`. If it is given, the
        space is checked against it.
        """
        name = str(name_or_path)
        if name in _FIXED:
            space = _FIXED[name]
        elif name in NAMES:
            if supernet is None:
                raise InputError(f"the space {name} depends on the supernet, which was not given")
            space = _default_for(supernet) if name == "default" else _only(supernet)
        elif Path(name).exists():
            settings = read_settings(name, [field.name for field in fields(cls)], _CHOICES)
            try:
                space = cls(**settings)
            except SubnetError as error:
                raise SubnetError(f"{name}: {error}") from None
        else:
            raise InputError(f"the space {name!r} is neither a file nor one of {', '.join(NAMES)}")
        if supernet is not None:
            space.check_fits(supernet)
        return space

    def to_dict(self) -> dict[str, Any]:
        return {name: list(getattr(self, name)) for name in _CHOICES} | {
            "head_size": self.head_size
        }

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
    def smallest(self) -> Subnet:
        return self._extreme(0)

    @property
    def largest(self) -> Subnet:
        return self._extreme(-1)

    def extremes(self) -> list[Subnet]:
        """Subnets of the greatest depth in which, between them, every choice occurs."""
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


_CHOICES = ("hidden_sizes", "num_heads", "ffn_sizes", "num_layers")
_HEADS, _FFN_SIZES = (2, 4, 6, 8, 10, 12), (512, 1024, 2048, 3072)
_FIXED = {
    "ehat": SearchSpace((360, 480, 540, 600, 768), _HEADS, _FFN_SIZES, (6, 8, 10, 12)),
    "ehat-limited": SearchSpace((600, 768), _HEADS, _FFN_SIZES, (8, 10, 12)),
}


def _only(supernet: Subnet) -> SearchSpace:
    shapes = {shape[1:] for shape in supernet.layer_shapes()}
    if len(shapes) > 1:
        raise InputError("this model's layers differ in size, so it needs a search space file")
    ((heads, width, ffn_size),) = shapes
    hidden, depth = supernet.hidden_size, supernet.num_layers
    return SearchSpace([hidden], [heads], [ffn_size], [depth], width // heads)


def _default_for(supernet: Subnet) -> SearchSpace:
    """`ehat` for BERT-base. Otherwise quarters of the heads, FFN and depth, at the hidden size
    and head size that the model was pretrained with."""
    if supernet == _FIXED["ehat"].largest:
        return _FIXED["ehat"]

    def quarters(sizes: Sequence[int], first: int) -> list[int]:
        return [-(-sizes[0] * quarter // 4) for quarter in range(first, 5)]

    full = _only(supernet)
    heads, ffn_sizes = quarters(full.num_heads, 1), quarters(full.ffn_sizes, 1)
    depths = quarters(full.num_layers, 2)
    return SearchSpace(full.hidden_sizes, heads, ffn_sizes, depths, full.head_size)
