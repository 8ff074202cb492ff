"""The tile table. A call's row depends on dtypes and capacities, never on the subnet.

The defaults were chosen from the compiler's output, and fit the 99 KiB of shared memory of the
smallest supported cards. `make gpu-report` times the candidates, and writes the winners to a file.
In `tuned/`, that file replaces the defaults on the card that it names.
"""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import blocks
from .launch import ceil_div

TUNED = Path(__file__).parent / "tuned"
PRODUCTS = ("forward", "input gradient", "weight gradient")
_PROCESSORS = 132  # an H100's
_FEW_ROWS = 64


class Tile(NamedTuple):
    rows: int
    cols: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # at 128, two blocks of 8 warps fit a processor


_BY_SIZE = {
    "large": Tile(128, 128, 64, 8, 3, 128),
    "medium": Tile(128, 64, 64, 4, 3),
    "small": Tile(64, 64, 64, 4, 4),
}
DEFAULTS: dict[str, Any] = {
    **{f"{name}, {size}": tile for name in PRODUCTS for size, tile in _BY_SIZE.items()},
    **{f"{name}, fp32": Tile(64, 64, 32, 4, 2) for name in PRODUCTS},
    **blocks.DEFAULTS,
}
TILE_CANDIDATES = (
    *_BY_SIZE.values(),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 32, 8, 4, 128),
    Tile(128, 256, 64, 8, 3),
    Tile(128, 64, 64, 8, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 32, 64, 4, 4),
)


@cache
def table(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    rows = dict(DEFAULTS)
    for file in sorted(TUNED.glob("*.json")):
        if (tuned := json.loads(file.read_bytes()))["card"] == card:
            rows |= {name: type(rows[name])(*row) for name, row in tuned["tiles"].items()}
    return rows


def size_class(rows: int, cols: int, outputs: int) -> str:
    """The largest tile that fills the card. Large ones must fill it twice, since a graph's rows
    and a subnet's widths are often half of their capacities."""
    tiles = ceil_div(rows, 128) * ceil_div(cols, 128) * outputs
    if rows <= _FEW_ROWS or 2 * tiles < _PROCESSORS:
        return "small"
    return "medium" if tiles < 2 * _PROCESSORS else "large"


@lru_cache(maxsize=1024)
def matmul_options(
    product: str,
    whole: tuple[int, int, int],
    dtype: torch.dtype,
    precision: str,
    device: torch.device,
) -> tuple[int, int, dict[str, Any]]:
    """A tile's rows and columns, and all the compile-time arguments. `whole` is the rows and
    columns of an output at the super weight's size, and the number of outputs."""
    tile = table(device)[f"{product}, {'fp32' if dtype == torch.float32 else size_class(*whole)}"]
    names = "ROWS", "COLS", "STEP", "num_warps", "num_stages", "maxnreg"
    return tile.rows, tile.cols, {"PRECISION": precision, **dict(zip(names, tile, strict=True))}


def use(rows: dict[str, Any], device: torch.device) -> None:
    """Replaces some rows for this process, as the sweep does."""
    table(device).update(rows)
    matmul_options.cache_clear()
