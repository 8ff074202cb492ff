"""What the subnets of all model families have in common."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from ..errors import SubnetError
from ..limits import MAX_FFN_SIZE, MAX_LAYERS
from ..storage.files import PathLike, write_json
from ..types import Record

Gene = tuple[str, int | None]
"""A field and a layer. Without a layer it is a width, or of a list its length."""


class Architecture:
    """A frozen dataclass of sizes: the one value that sampling, search, files and export use."""

    @property
    def approx_parameters(self) -> int:
        """Orders subnets about as their parameter counts do, without a model."""
        raise NotImplementedError

    def check_fits(self, supernet: "Architecture") -> None:
        """Raises `SubnetError` unless every size is within the supernet's."""
        raise NotImplementedError

    def to_dict(self) -> Record:
        stated = {key: v for key, v in asdict(cast(Any, self)).items() if v is not None}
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
    """By default up to the largest of all sizes; the supernet sets the true bounds."""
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


def choices_of(name: str, values: object, is_depth: bool) -> tuple[int, ...]:
    return tuple(
        sorted(set(whole_numbers(name, values, 1, MAX_LAYERS if is_depth else MAX_FFN_SIZE)))
    )


def per_layer(name: str, values: object, depth: int, least: int = 1) -> tuple[int, ...]:
    numbers = whole_numbers(name, values, least)
    if len(numbers) != depth:
        raise SubnetError(f"{name} has {len(numbers)} entries, but the subnet has {depth} layers")
    return numbers


def checked_layer_order(given: Sequence[int], depth: int) -> tuple[int, ...]:
    order = whole_numbers("layer_order", given, 0, MAX_LAYERS)
    if len(set(order)) != len(order) or len(order) < depth:
        raise SubnetError(f"layer_order must list {depth} different layers, not {list(order)}")
    return order
