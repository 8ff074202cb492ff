"""A subnet of a model with one stack of layers, such as BERT or GPT."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from ..errors import InputError, SubnetError
from ..types import Record
from .architecture import (
    Architecture,
    StackUnits,
    brief,
    check_within,
    kept_layers,
    per_layer,
    whole_number,
    whole_numbers,
)


class LayerShape(NamedTuple):
    layer: int  # of the supernet
    num_heads: int
    attention_width: int
    ffn_size: int


class SharedSizes(NamedTuple):
    heads: int
    head_size: int
    ffn_size: int
    group_size: int


@dataclass(frozen=True)
class Subnet(Architecture):
    """A hidden size, and a head count and FFN size for each layer.

    By default the heads regroup the hidden size, and the layers are the supernet's first ones.
    With `head_sizes`, each layer keeps its first heads at that size; with `layers`, the subnet
    keeps those layers. With `key_heads`, each layer's heads form so many equal groups, which share
    their keys and values. Each is stored as None where it only repeats the default, so that equal
    architectures are equal values. A layer with 0 heads or an FFN size of 0 skips that sublayer,
    with its norm. A `resolution` is the side in pixels to which an image model's inputs are scaled.
    """

    hidden_size: int
    num_heads: Sequence[int]
    ffn_sizes: Sequence[int]
    head_sizes: Sequence[int] | None = None
    layers: Sequence[int] | None = None
    key_heads: Sequence[int] | None = None
    resolution: int | None = None

    def __post_init__(self) -> None:
        hidden = whole_number("hidden_size", self.hidden_size)
        heads = whole_numbers("num_heads", self.num_heads, least=int(self.head_sizes is None))
        ffn_sizes = per_layer("ffn_sizes", self.ffn_sizes, len(heads), least=0)
        if not heads[0]:
            raise SubnetError("the subnet's first layer needs at least 1 head")
        if (0, 0) in zip(heads, ffn_sizes, strict=True):
            raise SubnetError("a layer has neither heads nor an FFN; leave it out of the layers")
        head_sizes = None
        if self.head_sizes is None:
            for layer, count in enumerate(heads):
                if hidden % count:
                    raise SubnetError(
                        f"layer {layer}: {count} heads do not divide the hidden size {hidden}"
                    )
        else:
            head_sizes = per_layer("head_sizes", self.head_sizes, len(heads))
            if set(map(operator.mul, heads, head_sizes)) == {hidden}:
                head_sizes = None
        layers = kept_layers("layers", self.layers, len(heads))
        groups = heads
        if self.key_heads is not None:
            groups = per_layer("key_heads", self.key_heads, len(heads), least=0)
        for layer, (count, keys) in enumerate(zip(heads, groups, strict=True)):
            if count != keys and (not count or not keys or count % keys):
                raise SubnetError(
                    f"layer {layer}: {keys} key heads do not divide its {count} heads"
                )
        values = hidden, heads, ffn_sizes, head_sizes, layers, None if groups == heads else groups
        side = None if self.resolution is None else whole_number("resolution", self.resolution)
        for field, value in zip(fields(self), (*values, side), strict=True):
            object.__setattr__(self, field.name, value)

    @property
    def num_layers(self) -> int:
        return len(self.num_heads)

    def layer_shapes(self) -> Iterator[LayerShape]:
        for i, (heads, ffn_size) in enumerate(zip(self.num_heads, self.ffn_sizes, strict=True)):
            width = self.hidden_size if self.head_sizes is None else heads * self.head_sizes[i]
            yield LayerShape(i if self.layers is None else self.layers[i], heads, width, ffn_size)

    def stack_units(self) -> list[StackUnits]:
        return [{x.layer: (x.num_heads, x.ffn_size) for x in self.layer_shapes()}]

    def within(self, larger: "Subnet") -> "Subnet":
        (ours,), (theirs,) = self.stack_units(), larger.stack_units()
        return replace(self, layers=[*map([*theirs].index, ours)])

    def group_sizes(self) -> list[int]:
        """Each layer's query heads for one key head."""
        pairs = zip(self.num_heads, self.key_heads or self.num_heads, strict=True)
        return [heads // keys if keys else 1 for heads, keys in pairs]

    def layer_head_sizes(self) -> Sequence[int]:
        return self.head_sizes or [self.hidden_size // heads for heads in self.num_heads]

    def only_layers(self, layers: Sequence[int]) -> "Subnet":
        """A supernet's full shape, cut down to these layers."""
        lists = {name: x for name, x in vars(self).items() if isinstance(x, tuple)}
        kept: Record = {name: [sizes[n] for n in layers] for name, sizes in lists.items()}
        return replace(self, **kept, layers=layers)

    def sublayer_widths(self) -> dict[int, int]:
        """The inner width of each sublayer that runs, by its place in the supernet: 2n for layer
        n's attention, and 2n + 1 for its FFN."""
        return {
            2 * shape.layer + is_ffn: width
            for shape in self.layer_shapes()
            for is_ffn, width in enumerate((shape.attention_width, shape.ffn_size))
            if width
        }

    @property
    def approx_parameters(self) -> int:
        pairs = zip(self.layer_shapes(), self.group_sizes(), strict=True)
        widths = (s.attention_width + s.attention_width // n + s.ffn_size for s, n in pairs)
        return 2 * self.hidden_size * sum(widths)

    @property
    def approx_work(self) -> int:
        return self.approx_parameters * (self.resolution or 1) ** 2

    def check_fits(self, supernet: Architecture) -> None:
        if not isinstance(supernet, Subnet):
            raise SubnetError("the subnet has one stack of layers, but the model has two")
        check_within("the hidden size", self.hidden_size, supernet.hidden_size)
        if self.resolution is not None:
            if supernet.resolution is None:
                raise SubnetError("the subnet has a resolution, but the model reads no images")
            check_within("the resolution", self.resolution, supernet.resolution)
        shapes, limits = list(self.layer_shapes()), list(supernet.layer_shapes())
        check_within("the depth that the subnet needs", shapes[-1].layer + 1, len(limits))
        for layer, *sizes in shapes:
            names = "head count", "attention width", "FFN size"
            for name, size, limit in zip(names, sizes, limits[layer][1:], strict=True):
                check_within(f"layer {layer}'s {name}", size, limit)
        most = supernet.group_sizes()
        for (layer, heads, *_), size in zip(shapes, self.group_sizes(), strict=True):
            keys = limits[layer].num_heads // most[layer]
            check_within(f"layer {layer}'s count of key_heads", heads // size, keys)
            check_within(f"layer {layer}'s count of heads for each key head", size, most[layer])

    def __str__(self) -> str:
        heads, ffn_sizes = brief(self.num_heads), brief(self.ffn_sizes)
        heads += f" with {brief(self.key_heads)} for keys" if self.key_heads else ""
        shape = f"depth {self.num_layers}, width {self.hidden_size}, heads {heads}, FFN {ffn_sizes}"
        return f"{shape}, {self.resolution} pixels" if self.resolution else shape


def shared_sizes(model: Subnet, advice: str = "choose the space full, or a file") -> SharedSizes:
    """The sizes that every layer has. A model whose layers differ is refused with the `advice`."""
    columns = model.num_heads, model.layer_head_sizes(), model.ffn_sizes, model.group_sizes()
    first, *others = set(map(SharedSizes, *columns))
    if others:
        raise InputError(f"this model's layers differ in size: {advice}")
    return first
