"""A subnet: the one value that sampling, search, files and export all use."""

import operator
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import SubnetError
from ..files import PathLike, check_keys, read_settings, write_json

MAX_LAYERS = 1024


class LayerShape(NamedTuple):
    layer: int  # of the supernet
    num_heads: int
    attention_width: int
    ffn_size: int


@dataclass(frozen=True)
class Subnet:
    """A hidden size, and a head count and FFN size for each layer.

    By default the heads regroup the hidden size, and the layers are the supernet's first ones.
    With `head_sizes`, each layer keeps its first heads at that size; with `layers`, the subnet
    keeps those layers. Either is stored as None where it only repeats the default, so that equal
    architectures are equal values.
    """

    hidden_size: int
    num_heads: Sequence[int]
    ffn_sizes: Sequence[int]
    head_sizes: Sequence[int] | None = None
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        hidden = whole_number("hidden_size", self.hidden_size)
        heads = whole_numbers("num_heads", self.num_heads)
        ffn_sizes = _per_layer("ffn_sizes", self.ffn_sizes, len(heads))
        head_sizes = layers = None
        if self.head_sizes is None:
            for layer, count in enumerate(heads):
                if hidden % count:
                    raise SubnetError(
                        f"layer {layer}: {count} heads do not divide the hidden size {hidden}"
                    )
        else:
            head_sizes = _per_layer("head_sizes", self.head_sizes, len(heads))
            if set(map(operator.mul, heads, head_sizes)) == {hidden}:
                head_sizes = None
        if self.layers is not None:
            layers = _per_layer("layers", self.layers, len(heads), least=0)
            if any(later <= earlier for earlier, later in pairwise(layers)):
                raise SubnetError(f"layers must increase, unlike {list(layers)}")
            if layers[-1] == len(heads) - 1:
                layers = None
        values = hidden, heads, ffn_sizes, head_sizes, layers
        for field, value in zip(fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    @property
    def num_layers(self) -> int:
        return len(self.num_heads)

    def layer_shapes(self) -> Iterator[LayerShape]:
        for i, (heads, ffn_size) in enumerate(zip(self.num_heads, self.ffn_sizes, strict=True)):
            width = self.hidden_size if self.head_sizes is None else heads * self.head_sizes[i]
            yield LayerShape(i if self.layers is None else self.layers[i], heads, width, ffn_size)

    def check_fits(self, supernet: "Subnet") -> None:
        """Raises `SubnetError` unless every size is within the supernet's."""

        def check(what: str, value: int, limit: int) -> None:
            if value > limit:
                raise SubnetError(f"{what} is {value}, but the supernet's is only {limit}")

        check("the hidden size", self.hidden_size, supernet.hidden_size)
        shapes, limits = list(self.layer_shapes()), list(supernet.layer_shapes())
        check("the depth that the subnet needs", shapes[-1].layer + 1, len(limits))
        for layer, *sizes in shapes:
            names = "head count", "attention width", "FFN size"
            for name, size, limit in zip(names, sizes, limits[layer][1:], strict=True):
                check(f"layer {layer}'s {name}", size, limit)

    def __str__(self) -> str:
        def brief(sizes: Sequence[int]) -> str:
            return str(sizes[0]) if len(set(sizes)) == 1 else ",".join(map(str, sizes))

        heads, ffn_sizes = brief(self.num_heads), brief(self.ffn_sizes)
        return f"depth {self.num_layers}, width {self.hidden_size}, heads {heads}, FFN {ffn_sizes}"

    def to_dict(self) -> dict[str, Any]:
        stated = {key: value for key, value in asdict(self).items() if value is not None}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in stated.items()}

    def save(self, path: PathLike) -> None:
        """Writes the JSON that `load_subnet` reads."""
        write_json(path, self.to_dict())


def load_subnet(path: PathLike) -> Subnet:
    """Reads a JSON or YAML file whose keys are the arguments of `Subnet`."""
    return parse_subnet(read_settings(path), path)


def parse_subnet(settings: Any, source: PathLike) -> Subnet:
    names = [field.name for field in fields(Subnet)]
    check_keys(settings, source, known=names, required=names[:3])
    try:
        return Subnet(**settings)
    except SubnetError as error:
        raise SubnetError(f"{source}: {error}") from None


def as_subnet(config: Any) -> Subnet:
    """A subnet, or the one that a config object of the original scripts has sampled."""
    if isinstance(config, Subnet):
        return config
    try:
        hidden, depth = config.sample_hidden_size, config.sample_num_hidden_layers
        lists = config.sample_num_attention_heads, config.sample_intermediate_size
    except AttributeError as error:
        raise SubnetError(f"expected a Subnet or a config with sample_* sizes: {error}") from None
    heads, ffn_sizes = ([v] * depth if isinstance(v, int) else v[:depth] for v in lists)
    return Subnet(hidden, _per_layer("sample_num_attention_heads", heads, depth), ffn_sizes)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SubnetError(f"{name} takes whole numbers, not {reprlib.repr(value)}")
    if value < least:
        raise SubnetError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def whole_numbers(name: str, values: Any, least: int = 1) -> tuple[int, ...]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise SubnetError(f"{name} must be a list, not {reprlib.repr(values)}")
    if not 1 <= len(values) <= MAX_LAYERS:
        raise SubnetError(f"{name} must have 1 to {MAX_LAYERS} entries, not {len(values)}")
    return tuple(whole_number(name, value, least) for value in values)


def _per_layer(name: str, values: Any, depth: int, least: int = 1) -> tuple[int, ...]:
    numbers = whole_numbers(name, values, least)
    if len(numbers) != depth:
        raise SubnetError(f"{name} has {len(numbers)} entries, but the subnet has {depth} layers")
    return numbers
