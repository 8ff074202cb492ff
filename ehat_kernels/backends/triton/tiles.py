"""Tile shapes for the matmuls. They depend on dtypes and the row capacity, never on the subnet.

Every entry fits the 99 KiB of shared memory of the smallest supported cards. They were chosen
from the compiler's output, and have not been timed on a GPU.
"""

from functools import cache
from typing import Any

import torch

from .launch import DTYPES, dot_precision

FEW_ROWS = 64

# (rows, columns, depth, warps, stages)
_TILES = {
    "fp32": (64, 64, 32, 4, 2),
    "16-bit": (128, 128, 64, 8, 3),
    "16-bit from fp32": (128, 128, 32, 8, 3),
    # A weight has too few large tiles to fill the card, and so has a handful of rows.
    "16-bit, small": (64, 64, 64, 4, 4),
    "16-bit from fp32, small": (64, 64, 32, 4, 4),
}


def matmul_options(
    dtype: torch.dtype, a: torch.dtype, b: torch.dtype, small: bool
) -> dict[str, Any]:
    """The compile-time arguments of a product in `dtype` of operands stored as `a` and `b`."""
    return _options(dtype, torch.float32 in (a, b), small, dot_precision(dtype))


@cache
def _options(dtype: torch.dtype, from_fp32: bool, small: bool, precision: str) -> dict[str, Any]:
    kind = "16-bit" + " from fp32" * from_fp32 + ", small" * small
    tile = _TILES["fp32" if dtype == torch.float32 else kind]
    names = "ROWS", "COLS", "STEP", "num_warps", "num_stages"
    return {"DTYPE": DTYPES[dtype], "PRECISION": precision, **dict(zip(names, tile, strict=True))}
