"""Attention's rows of the tile table, and what else `ehat tune` tries for each."""

from typing import NamedTuple

import torch

PASSES = ("forward", "query gradient", "key gradient")
HEAD_SIZES = (32, 64, 128)  # of the fixed-head kernel, which pads the sizes between them


class Block(NamedTuple):
    """A block of the general kernel: `rows` queries against as many keys."""

    rows: int
    warps: int
    stages: int


class FixedBlock(NamedTuple):
    """A block of the fixed-head kernel. A program holds `rows` queries, and loops over the keys
    `step` at a time. For the key gradient it holds keys, and loops over the queries."""

    rows: int
    step: int
    warps: int
    stages: int


def _by_pass(variant: str, *blocks: Block | FixedBlock) -> dict[str, Block | FixedBlock]:
    names = (f"attention {name}, {variant}" for name in PASSES)
    return dict(zip(names, blocks, strict=True))


_GENERAL_DEFAULTS = {
    **_by_pass("aligned", *[Block(64, 4, 1)] * 3),
    # Heads start at any address, so each element is its own load. Larger blocks spill registers.
    **_by_pass("any", *[Block(32, 4, 1)] * 3),
}
_FIXED_DEFAULTS = {
    **_by_pass("head 32", *[FixedBlock(64, 64, 4, 3)] * 3),
    **_by_pass("head 64", *[FixedBlock(64, 64, 4, 3)] * 3),
    **_by_pass(
        "head 128", FixedBlock(128, 64, 8, 2), FixedBlock(64, 32, 4, 3), FixedBlock(64, 32, 4, 3)
    ),
}
DEFAULTS = _GENERAL_DEFAULTS | _FIXED_DEFAULTS

_GENERAL = [(64, 4, 1), (64, 4, 2), (64, 8, 1), (128, 8, 1), (32, 4, 1), (32, 2, 1)]
_FIXED = [
    (64, 64, 4, 3),
    (64, 64, 4, 2),
    (64, 32, 4, 3),
    (128, 32, 8, 3),
    (128, 64, 8, 2),
    (128, 64, 8, 3),
    (128, 128, 8, 2),
]
CANDIDATES: dict[str, list[Block | FixedBlock]] = {
    **{name: [Block(*row) for row in _GENERAL] for name in _GENERAL_DEFAULTS},
    **{name: [FixedBlock(*row) for row in _FIXED] for name in _FIXED_DEFAULTS},
}


def padded_size(head_size: int) -> int:
    return next(size for size in HEAD_SIZES if size >= head_size)


def variant(head_size: int, dtype: torch.dtype, *, on_device: bool = False) -> str:
    """The kernel for heads of this size, given aligned strides and no bias.

    Each head size is another compilation. So a size is padded only where the head count or the
    width is `on_device`, and one size serves a whole graph. An eager run of a space that regroups
    its width into heads passes through many.
    """
    if dtype.itemsize != 2 or head_size % 8:
        return "any"
    if head_size in HEAD_SIZES or (on_device and HEAD_SIZES[0] < head_size < HEAD_SIZES[-1]):
        return f"head {padded_size(head_size)}"
    return "aligned"
