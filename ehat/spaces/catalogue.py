"""The spaces that have names, and the files that describe others."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import InputError, SubnetError
from ..files import PathLike, check_keys, read_settings
from .search_space import CHOICES, SearchSpace
from .subnet import Subnet, parse_subnet

_HEADS, _FFN_SIZES = (2, 4, 6, 8, 10, 12), (512, 1024, 2048, 3072)
_FIXED = {
    "ehat": SearchSpace((360, 480, 540, 600, 768), _HEADS, _FFN_SIZES, (6, 8, 10, 12)),
    "ehat-limited": SearchSpace((600, 768), _HEADS, _FFN_SIZES, (8, 10, 12)),
}


def _uniform_sizes(supernet: Subnet) -> tuple[int, int, int]:
    """The head count, head size and FFN size that all layers share."""
    shapes = {shape[1:] for shape in supernet.layer_shapes()}
    if len(shapes) > 1:
        raise InputError("this model's layers differ in size: choose the space full, or a file")
    ((heads, width, ffn_size),) = shapes
    return heads, width // heads, ffn_size


def _quarters(size: int, first: int) -> Sequence[int]:
    return [-(-size * quarter // 4) for quarter in range(first, 5)]


def _default(supernet: Subnet, is_limited: bool = False) -> SearchSpace:
    """The original scripts' for BERT-base. Otherwise quarters of the heads, FFN and depth, at the
    hidden size and head size that the model was pretrained with."""
    if supernet == _FIXED["ehat"].largest:
        return _FIXED["ehat-limited" if is_limited else "ehat"]
    heads, head_size, ffn_size = _uniform_sizes(supernet)
    narrowest, shallowest = (3, 3) if is_limited else (1, 2)
    widths = _quarters(heads, narrowest), _quarters(ffn_size, narrowest)
    depths = _quarters(supernet.num_layers, shallowest)
    return SearchSpace([supernet.hidden_size], *widths, depths, head_size)


def _dynabert(supernet: Subnet) -> SearchSpace:
    heads, head_size, ffn_size = _uniform_sizes(supernet)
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


_DERIVED: dict[str, Callable[[Subnet], SearchSpace]] = {
    "default": _default,
    "default-limited": lambda supernet: _default(supernet, is_limited=True),
    "dynabert": _dynabert,
    "full": lambda supernet: SearchSpace.of([supernet]),
}
NAMES = sorted([*_FIXED, *_DERIVED])


def load_space(name_or_path: PathLike, supernet: Subnet | None) -> SearchSpace:
    name = str(name_or_path)
    if name in _FIXED:
        space = _FIXED[name]
    elif name in _DERIVED:
        if supernet is None:
            raise InputError(f"the space {name} depends on the supernet, which was not given")
        space = _DERIVED[name](supernet)
    elif Path(name).exists():
        space = _read(name)
    else:
        raise InputError(f"the space {name!r} is neither a file nor one of {', '.join(NAMES)}")
    if supernet is not None:
        space.check_fits(supernet)
    return space


def _read(path: str) -> SearchSpace:
    settings = read_settings(path)
    if "subnets" in settings:
        check_keys(settings, path, known=["subnets"])
        if not isinstance(listed := settings["subnets"], list) or not listed:
            raise SubnetError(f"{path}: subnets must be a list with at least 1 entry")
        numbered = enumerate(listed, 1)
        return SearchSpace.of(parse_subnet(one, f"{path}, subnet {n}") for n, one in numbered)
    check_keys(settings, path, known=[*CHOICES, "head_size"], required=CHOICES)
    try:
        return SearchSpace(**settings)
    except SubnetError as error:
        raise SubnetError(f"{path}: {error}") from None
