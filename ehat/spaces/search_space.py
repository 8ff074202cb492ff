"""The usual search space, the spaces that have names, and the files that describe any space."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InputError, SubnetError
from ..limits import MAX_LISTED_SUBNETS
from ..storage.files import PathLike, check_keys, read_settings
from ..types import Record
from . import hat_format
from .architecture import Architecture, checked_layer_order, whole_number
from .grouped import GroupedSpace, Traits, named_space, usual_layer_order
from .listed import ListedSpace, dynabert_space, quarters, stock_space
from .space import Pick, Space
from .subnet import Subnet, shared_sizes
from .subnet_files import built_from, parse_subnet
from .translation import TranslationSpace

CHOICES = ("hidden_sizes", "num_heads", "ffn_sizes", "num_layers")


@dataclass(frozen=True)
class SearchSpace(Space):
    """The choices for a subnet's hidden size and depth, and for each layer's heads and FFN size.

    Heads regroup the hidden size, and so must divide it, unless `head_size` keeps their size. A
    subnet has the first layers of `layer_order`, which by default is the model's own. An image
    model's `resolutions` are in pixels, and by default only its own.
    """

    hidden_sizes: Sequence[int]
    num_heads: Sequence[int]
    ffn_sizes: Sequence[int]
    num_layers: Sequence[int]
    head_size: int | None = None
    layer_order: Sequence[int] | None = None
    resolutions: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._sort_choices(CHOICES if self.resolutions is None else (*CHOICES, "resolutions"))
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
        return load_space(name_or_path, supernet)

    @staticmethod
    def of(subnets: Iterable[Architecture]) -> Space:
        """The space of exactly these subnets."""
        return ListedSpace(subnets)

    def to_dict(self) -> Record:
        lists: Record = {name: list(getattr(self, name)) for name in CHOICES}
        optional = {"layer_order": self.layer_order, "resolutions": self.resolutions}
        return lists | {"head_size": self.head_size} | {k: [*x] for k, x in optional.items() if x}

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
        side = rng.choice(self.resolutions) if self.resolutions else None
        return self._subnet(side, hidden, heads, ffn_sizes)

    def assemble(self, pick: Pick) -> Subnet:
        hidden = pick(("hidden_size", None), self.hidden_sizes)
        layers = range(pick(("num_heads", None), self.num_layers))
        heads = [pick(("num_heads", layer), self._heads_for(hidden)) for layer in layers]
        ffn_sizes = [pick(("ffn_sizes", layer), self.ffn_sizes) for layer in layers]
        side = pick(("resolution", None), self.resolutions) if self.resolutions else None
        return self._subnet(side, hidden, heads, ffn_sizes)

    @property
    def size(self) -> int:
        options = [len(self._heads_for(h)) * len(self.ffn_sizes) for h in self.hidden_sizes]
        return len(self._sides) * sum(
            count**depth for count in options for depth in self.num_layers
        )

    def __iter__(self) -> Iterator[Subnet]:
        for side, hidden, depth in itertools.product(
            self._sides, self.hidden_sizes, self.num_layers
        ):
            options = itertools.product(self._heads_for(hidden), self.ffn_sizes)
            for layers in itertools.product(options, repeat=depth):
                yield self._subnet(side, hidden, *map(list, zip(*layers, strict=True)))

    def extremes(self) -> list[Architecture]:
        depth = self.num_layers[-1]
        pairs = [(h, a) for h in self.hidden_sizes for a in self._heads_for(h)]
        shapes = [(*pair, self.ffn_sizes[-1]) for pair in pairs]
        shapes += [(*pairs[0], size) for size in self.ffn_sizes]
        sides = self._sides
        return [self._subnet(r, h, [a] * depth, [f] * depth) for h, a, f in shapes for r in sides]

    @property
    def _sides(self) -> Sequence[int | None]:
        return self.resolutions or [None]

    def _heads_for(self, hidden: int) -> list[int]:
        return [count for count in self.num_heads if self.head_size or hidden % count == 0]

    def _subnet(
        self, resolution: int | None, hidden: int, heads: list[int], ffn_sizes: list[int]
    ) -> Subnet:
        head_sizes = None if self.head_size is None else [self.head_size] * len(heads)
        layers = sorted(self.layer_order[: len(heads)]) if self.layer_order else None
        return Subnet(hidden, heads, ffn_sizes, head_sizes, layers, resolution=resolution)


_HEADS, _FFN_SIZES = (2, 4, 6, 8, 10, 12), (512, 1024, 2048, 3072)
_FIXED = {
    "ehat": SearchSpace((360, 480, 540, 600, 768), _HEADS, _FFN_SIZES, (6, 8, 10, 12)),
    "ehat-limited": SearchSpace((600, 768), _HEADS, _FFN_SIZES, (8, 10, 12)),
}


def _default(supernet: Subnet, is_limited: bool = False) -> SearchSpace:
    """Quarters of the heads, FFN and depth, at the sizes that the model was pretrained with."""
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    narrowest, shallowest = (3, 3) if is_limited else (1, 2)
    return SearchSpace(
        hidden_sizes=[supernet.hidden_size],
        num_heads=quarters(heads, narrowest),
        ffn_sizes=quarters(ffn_size, narrowest),
        num_layers=quarters(supernet.num_layers, shallowest),
        head_size=head_size,
        layer_order=usual_layer_order(supernet.num_layers),
    )


def as_stored(space: Space, stated: str) -> Space:
    """The space that a profile or a search was made with, of which it states only the hash. One of
    0.1.0 that named `default` or `default-limited` has that release's."""
    if not isinstance(space, SearchSpace) or space.layer_order is None:
        return space
    earlier = replace(space, layer_order=None), *_FIXED.values()
    return next((old for old in earlier if old.digest() in stated), space)


_DERIVED: dict[str, Callable[[Subnet], Space]] = {
    "default": _default,
    "default-limited": lambda supernet: _default(supernet, is_limited=True),
    "dynabert": dynabert_space,
    "stock": stock_space,
}
NAMES = sorted([*_FIXED, *_DERIVED, "full"])


def load_space(
    name_or_path: PathLike, supernet: Architecture | None, traits: Traits | None = None
) -> Space:
    """`SearchSpace.load`, with the `traits` of a Llama-style model."""
    name = str(name_or_path)
    space: Space
    if name in _FIXED:
        space = _FIXED[name]
    elif name in NAMES and supernet is None:
        raise InputError(f"the space {name} depends on the supernet, which was not given")
    elif name == "full" and supernet is not None:
        space = SearchSpace.of([supernet])
    elif name in _DERIVED:
        if not isinstance(supernet, Subnet):
            raise InputError(f"this model has no space {name}; choose default, full or a file")
        if supernet.key_heads and traits is None:
            raise InputError(f"the space {name} depends on this model; use model.load_space")
        space = named_space(name, supernet, traits) if traits else _DERIVED[name](supernet)
    elif Path(name).exists():
        space = parse_space(read_settings(name), name)
    else:
        raise InputError(f"the space {name!r} is neither a file nor one of {', '.join(NAMES)}")
    if supernet is not None:
        space.check_fits(supernet)
    return space


def parse_space(settings: Record, source: str) -> Space:
    if "subnets" in settings:
        check_keys(settings, source, known=["subnets"])
        if not isinstance(listed := settings["subnets"], list) or not listed:
            raise SubnetError(f"{source}: subnets must be a list with at least 1 entry")
        if len(listed) > MAX_LISTED_SUBNETS:
            raise SubnetError(
                f"{source} lists {len(listed)} subnets, but the limit is {MAX_LISTED_SUBNETS}"
            )
        numbered = enumerate(listed, 1)
        return SearchSpace.of(parse_subnet(keys, f"{source}, subnet {n}") for n, keys in numbered)
    if hat_format.has_keys(settings, hat_format.SPACE_KEYS):
        settings = hat_format.space_arguments(settings, source)
    if "key_heads" in settings:
        return built_from(GroupedSpace, settings, source)
    kind = TranslationSpace if "encoder_widths" in settings else SearchSpace
    return built_from(kind, settings, source)
