"""What the subnets of all model families have in common."""

import itertools
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ..errors import SubnetError
from ..limits import MAX_FFN_SIZE, MAX_LAYERS
from ..storage.files import PathLike, write_json
from ..types import Record

Gene = tuple[str, int | None]
"""A field and a layer. Without a layer it is a width, or of a list its length."""
StackUnits = Mapping[int, tuple[int, ...]]
"""The heads or neurons of each sublayer, by the supernet's layers that a stack keeps."""


class Place(NamedTuple):
    """Where a sublayer lies."""

    stack: int
    layer: int
    sublayer: int


class Architecture:
    """A frozen dataclass of sizes: the one value that sampling, search, files and export use."""

    resolution: int | None = None

    def stack_units(self) -> list[StackUnits]:
        raise NotImplementedError

    def units(self) -> dict[Place, int]:
        """The heads or neurons of each sublayer that runs, in the order that they do."""
        return {
            Place(stack, layer, sublayer): count
            for stack, layers in enumerate(self.stack_units())
            for layer, counts in layers.items()
            for sublayer, count in enumerate(counts)
            if count
        }

    def within(self, larger: Self) -> Self:
        """The same subnet, as one of the model that was extracted from a `larger` one."""
        raise NotImplementedError

    @property
    def approx_parameters(self) -> int:
        """Orders subnets about as their parameter counts do, without a model."""
        raise NotImplementedError

    @property
    def approx_work(self) -> int:
        """Orders subnets about as their FLOPs do."""
        return self.approx_parameters

    def check_fits(self, supernet: "Architecture") -> None:
        """Raises `SubnetError` unless every size is within the supernet's."""
        raise NotImplementedError

    def to_dict(self) -> Record:
        stated = {key: v for key, v in vars(self).items() if v is not None}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in stated.items()}

    def genes(self) -> dict[Gene, int]:
        genes: dict[Gene, int] = {}
        for name, value in vars(self).items():
            if isinstance(value, tuple):
                genes[name, None] = len(value)
                genes.update(((name, layer), size) for layer, size in enumerate(value))
            elif value is not None:
                genes[name, None] = value
        return genes

    def save(self, path: PathLike) -> None:
        """Writes the JSON that `load_subnet` reads."""
        write_json(path, self.to_dict())


def check_within(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise SubnetError(f"{what} is {value}, but the supernet's is only {limit}")


def brief(sizes: Sequence[int]) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else ",".join(map(str, sizes))


def whole_number(name: str, value: Any, least: int = 1, most: int = MAX_FFN_SIZE) -> int:
    """Checks one size. The default limit is the largest of all; the supernet sets the true one."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SubnetError(f"{name} takes whole numbers, not {reprlib.repr(value)}")
    if value < least:
        raise SubnetError(f"{name} must be at least {least}, not {value}")
    if value > most:
        raise SubnetError(f"{name} has {reprlib.repr(value)}, but the limit is {most}")
    return operator.index(value)


def whole_numbers(
    name: str, values: Any, least: int = 1, most: int = MAX_FFN_SIZE
) -> tuple[int, ...]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise SubnetError(f"{name} must be a list, not {reprlib.repr(values)}")
    if not 1 <= len(values) <= MAX_LAYERS:
        raise SubnetError(f"{name} must have 1 to {MAX_LAYERS} entries, not {len(values)}")
    return tuple(whole_number(name, value, least, most) for value in values)


def per_layer(name: str, values: object, depth: int, least: int = 1) -> tuple[int, ...]:
    numbers = whole_numbers(name, values, least=least)
    if len(numbers) != depth:
        raise SubnetError(f"{name} has {len(numbers)} entries, but the subnet has {depth} layers")
    return numbers


def kept_layers(name: str, layers: object, depth: int) -> tuple[int, ...] | None:
    """Checks a subnet's choice of layers. It is None where they are the first ones."""
    if layers is None:
        return None
    numbers = per_layer(name, layers, depth, least=0)
    if any(later <= earlier for earlier, later in itertools.pairwise(numbers)):
        raise SubnetError(f"{name} must increase, unlike {list(numbers)}")
    return None if numbers[-1] == depth - 1 else numbers


def checked_layer_order(layers: Sequence[int], depth: int) -> tuple[int, ...]:
    order = whole_numbers("layer_order", layers, least=0, most=MAX_LAYERS)
    if len(set(order)) != len(order) or len(order) < depth:
        raise SubnetError(f"layer_order must list {depth} different layers, not {list(order)}")
    return order
