"""Attention's rows of the tile table, and what else `ehat tune` tries for each."""

from typing import Any, NamedTuple

PASSES = ("forward", "query gradient", "key gradient")


class Block(NamedTuple):
    """Of the general kernel: so many queries against as many keys."""

    rows: int
    warps: int
    stages: int


DEFAULTS: dict[str, Any] = {
    **{f"attention {name}, aligned": Block(64, 4, 1) for name in PASSES},
    # Heads start at any address, so each element is its own load. Larger blocks spill registers.
    **{f"attention {name}, any": Block(32, 4, 1) for name in PASSES},
}
_GENERAL = [(64, 4, 1), (64, 4, 2), (64, 8, 1), (128, 8, 1), (32, 4, 1), (32, 2, 1)]
CANDIDATES: dict[str, list[Any]] = {name: [Block(*row) for row in _GENERAL] for name in DEFAULTS}
