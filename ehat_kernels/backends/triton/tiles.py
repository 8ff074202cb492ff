"""The tile table. A call's row depends on dtypes and capacities, never on the subnet.

The defaults were chosen from the compiler's output, and fit the 99 KiB of shared memory of the
smallest supported cards. `ehat tune` checks and times the candidates on a card, and its winners
then replace the defaults there.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from . import tables
from .attention import blocks
from .launch import ceil_div
from .tables import Candidate

PRODUCTS = ("forward", "input gradient", "weight gradient")
DESCRIBED = ", descriptors"  # ends the name of a row for the calls that suit tensor descriptors
GRAIN = 64  # a plan serves all counts of tokens that round up to the same multiple of this
_PROCESSORS = 132  # an H100's
_FEW_ROWS = 64
_MANY_TOKENS, _TOKENS_PER_SPLIT = 4096, 1024  # by estimate, where a second launch starts to pay


class Tile(NamedTuple):
    """A matmul's block sizes and launch options, like a `triton.Config`."""

    rows: int
    cols: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # at 128, two blocks of 8 warps fit a processor
    resident: int = 2  # the programs that a processor should hold at once
    splits: int = 1  # the most programs that may share a weight gradient's tile


_BY_SIZE = {
    "large": Tile(128, 128, 64, 8, 3, 128),
    "medium": Tile(128, 64, 64, 4, 3),
    "small": Tile(64, 64, 64, 4, 4),
}
LONG = "weight gradient, long"  # of few tiles and many tokens
_MATMULS = {
    **{f"{name}, {size}": tile for name in PRODUCTS for size, tile in _BY_SIZE.items()},
    LONG: _BY_SIZE["large"]._replace(splits=8),
}
# The rows for descriptors have no default, since they must first pass their check on the card.
DEFAULTS: dict[str, Candidate] = {
    **_MATMULS,
    **{f"{name}, fp32": Tile(64, 64, 32, 4, 2) for name in PRODUCTS},
    **blocks.DEFAULTS,
}
_WITH_POINTERS = [
    *_BY_SIZE.values(),
    Tile(128, 128, 64, 8, 4, resident=1),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 256, 64, 8, 3, resident=1),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 32, 64, 4, 4),
]
_WITH_DESCRIPTORS = [
    Tile(128, 256, 64, 8, 3, resident=1),
    Tile(128, 128, 64, 8, 4, resident=1),
    Tile(128, 128, 64, 8, 3, 128),
    Tile(128, 128, 64, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 4, resident=3),
]


def _for_long(tiles: list[Tile]) -> list[Tile]:
    """Large tiles with a split, and small ones without."""
    return [tile._replace(splits=8) if tile.rows * tile.cols >= 128**2 else tile for tile in tiles]


PORTABLE_CANDIDATES: dict[str, Sequence[Candidate]] = {
    **dict.fromkeys(_MATMULS, _WITH_POINTERS),
    LONG: _for_long(_WITH_POINTERS),
    **blocks.CANDIDATES,
}
DESCRIPTOR_CANDIDATES: dict[str, Sequence[Candidate]] = {
    **{name + DESCRIBED: _WITH_DESCRIPTORS for name in _MATMULS},
    LONG + DESCRIBED: _for_long(_WITH_DESCRIPTORS),
}


def candidates(device: torch.device) -> dict[str, Sequence[Candidate]]:
    """All that a tuned table may hold, by row. The interpreter has descriptors too."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
        return PORTABLE_CANDIDATES
    return PORTABLE_CANDIDATES | DESCRIPTOR_CANDIDATES


class Plan(NamedTuple):
    """How to launch a product with a tile."""

    rows: int
    cols: int
    most_programs: int  # for each weight
    splits: int
    options: dict[str, object]  # the compile-time arguments

    def programs(self, height: int, width: int) -> int:
        rows, cols, most, _, _ = self
        tiles = (-height // rows) * (-width // cols)
        return tiles if tiles < most else most


@cache
def tuned(device: torch.device) -> tables.Table:
    return tables.load(tables.empty_table(device), candidates(device), PORTABLE_CANDIDATES)


@cache
def table(device: torch.device) -> dict[str, Any]:
    return DEFAULTS | tuned(device).tiles


def row_of(product: str, tokens: int, height: int, width: int, count: int) -> str:
    """The row for a 16-bit product with `count` super weights of that height and width.

    It has the largest tile that fills the card. Large ones must fill it twice, since a graph's rows
    and a subnet's widths are often half of their capacities.
    """
    if product == "weight gradient":
        rows, cols = height, width
    else:
        rows, cols = tokens, height if product == "forward" else width
    tiles = ceil_div(rows, 128) * ceil_div(cols, 128) * count
    if product == "weight gradient" and tiles < _PROCESSORS and tokens >= _MANY_TOKENS:
        return LONG
    if rows <= _FEW_ROWS or 2 * tiles < _PROCESSORS:
        return f"{product}, small"
    return f"{product}, {'medium' if tiles < 2 * _PROCESSORS else 'large'}"


def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@lru_cache(maxsize=4096)
def matmul_plan(
    product: str,
    grains: int,
    height: int,
    width: int,
    count: int,
    dtype: torch.dtype,
    precision: str,
    device: torch.device,
) -> tuple[Plan, Plan | None]:
    """The plan with pointers, and the one with descriptors if the table has one. `grains` counts
    the tokens, and the next three are as for `row_of`."""
    tokens, rows = grains * GRAIN, table(device)

    def plan(tile: Tile, is_described: bool) -> Plan:
        options: dict[str, object] = {
            "PRECISION": precision,
            "ROWS": tile.rows,
            "COLS": tile.cols,
            "STEP": tile.step,
            "DESCRIPTORS": is_described,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "maxnreg": tile.registers,
        }
        room, most_programs, splits = max(processors(device) * tile.resident // count, 1), 2**31, 1
        if product == "weight gradient":
            tiles = max(ceil_div(height, tile.rows) * ceil_div(width, tile.cols), 1)
            splits = max(min(tile.splits, room // tiles, tokens // _TOKENS_PER_SPLIT), 1)
        elif is_described:
            most_programs = room
        return Plan(tile.rows, tile.cols, most_programs, splits, options)

    if dtype == torch.float32:
        return plan(rows[f"{product}, fp32"], is_described=False), None
    name = row_of(product, tokens, height, width, count)
    described = rows.get(name + DESCRIBED)
    return plan(rows[name], is_described=False), described and plan(described, is_described=True)


def use(rows: Mapping[str, Candidate | None], device: torch.device) -> None:
    """Replaces some rows for this process. None turns a row for descriptors off."""
    table(device).update(rows)
    matmul_plan.cache_clear()
