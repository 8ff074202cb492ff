"""The spaces that have names, and the files that describe spaces and subnets."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from ..errors import InputError, SubnetError
from ..limits import MAX_LISTED_SUBNETS
from ..storage.files import PathLike, check_keys, read_settings
from ..types import Record
from . import hat_format
from .architecture import Architecture
from .grouped import GroupedSpace, Traits, named_space, usual_layer_order
from .search_space import SearchSpace
from .space import Space
from .subnet import Subnet, shared_sizes
from .translation import TranslationSpace, TranslationSubnet

_HEADS, _FFN_SIZES = (2, 4, 6, 8, 10, 12), (512, 1024, 2048, 3072)
_FIXED = {
    "ehat": SearchSpace((360, 480, 540, 600, 768), _HEADS, _FFN_SIZES, (6, 8, 10, 12)),
    "ehat-limited": SearchSpace((600, 768), _HEADS, _FFN_SIZES, (8, 10, 12)),
}


def _quarters(size: int, first: int) -> Sequence[int]:
    return [-(-size * quarter // 4) for quarter in range(first, 5)]


def _default(supernet: Subnet, is_limited: bool = False) -> SearchSpace:
    """Quarters of the heads, FFN and depth, at the sizes that the model was pretrained with."""
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    narrowest, shallowest = (3, 3) if is_limited else (1, 2)
    widths = _quarters(heads, narrowest), _quarters(ffn_size, narrowest)
    depths = _quarters(supernet.num_layers, shallowest)
    order = usual_layer_order(supernet.num_layers)
    return SearchSpace([supernet.hidden_size], *widths, depths, head_size, order)


def as_stored(space: Space, stated: str) -> Space:
    """A profile and a search state only the hash of their space. One of 0.1.0 that named `default`
    or `default-limited` has that release's, which this finds."""
    if not isinstance(space, SearchSpace) or space.layer_order is None:
        return space
    earlier = replace(space, layer_order=None), *_FIXED.values()
    return next((one for one in earlier if one.digest() in stated), space)


def _dynabert(supernet: Subnet) -> Space:
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    return SearchSpace.of(
        Subnet(
            supernet.hidden_size,
            [count] * depth,
            [size] * depth,
            [head_size] * depth,
            [i * supernet.num_layers // depth for i in range(depth)],
        )
        for depth in _quarters(supernet.num_layers, 2)
        for count, size in zip(_quarters(heads, 1), _quarters(ffn_size, 1), strict=True)
    )


def _from_first_to_last(layers: int, depth: int) -> list[int]:
    """A fine-tuned head has learned to read the last layer, and ModernBERT needs its first."""
    if depth == 1:
        return [0]
    return [(layers - 1) - (layers - 1) * i // (depth - 1) for i in reversed(range(depth))]


def stock_space(
    supernet: Subnet,
    ffn_follows_width: bool = False,
    nearest_layers: Callable[[Sequence[int]], list[int]] = sorted,
) -> Space:
    """The shapes that transformers' own classes have: layers alike, whose heads fill the width."""
    heads, head_size, ffn_size, _ = shared_sizes(supernet)
    layers = {
        depth: nearest_layers(_from_first_to_last(supernet.num_layers, depth))
        for depth in _quarters(supernet.num_layers, 2)
    }
    return SearchSpace.of(
        Subnet(
            count * head_size,
            [count] * depth,
            [4 * count * head_size if ffn_follows_width else size] * depth,
            layers=layers[depth],
        )
        for depth in layers
        for count in _quarters(heads, 2)
        for size in _quarters(ffn_size, 1)
    )


_DERIVED: dict[str, Callable[[Subnet], Space]] = {
    "default": _default,
    "default-limited": lambda supernet: _default(supernet, is_limited=True),
    "dynabert": _dynabert,
    "stock": stock_space,
}
NAMES = sorted([*_FIXED, *_DERIVED, "full"])


def load_space(
    name_or_path: PathLike, supernet: Architecture | None, traits: Traits | None = None
) -> Space:
    """`traits` are a Llama-style model's."""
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
            raise InputError(f"a translation model has no space {name}; choose full, or a file")
        traits = traits or (Traits() if supernet.key_heads else None)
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
        return SearchSpace.of(parse_subnet(one, f"{source}, subnet {n}") for n, one in numbered)
    if hat_format.has_keys(settings, hat_format.SPACE_KEYS):
        settings = hat_format.space_arguments(settings, source)
    if "key_heads" in settings:
        return _build(GroupedSpace, settings, source)
    return _build(
        TranslationSpace if "encoder_widths" in settings else SearchSpace, settings, source
    )


def load_subnet(path: PathLike) -> Architecture:
    """Reads a JSON or YAML file with the arguments of `Subnet` or `TranslationSubnet`, or one of
    HAT's subtransformer files."""
    return parse_subnet(read_settings(path), str(path))


def parse_subnet(settings: Record, source: str) -> Architecture:
    check_keys(settings, source)
    if hat_format.has_keys(settings, hat_format.SUBNET_KEYS):
        settings = hat_format.subnet_arguments(settings, source)
    return _build(TranslationSubnet if "encoder_width" in settings else Subnet, settings, source)


def _build(kind: Any, settings: Record, source: str) -> Any:
    required = [field.name for field in fields(kind) if field.default is MISSING]
    check_keys(settings, source, [field.name for field in fields(kind)], required)
    try:
        return kind(**settings)
    except SubnetError as error:
        raise SubnetError(f"{source}: {error}") from None
