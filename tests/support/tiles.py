"""Puts rows into the tile table for one test, and notes what is launched."""

from contextlib import contextmanager
from unittest import mock

import torch

from ehat_kernels.backends.triton import tiles
from ehat_kernels.backends.triton.launch import Kernel

MATMUL_ROWS = [
    name for name in tiles.DEFAULTS if name.startswith(tiles.PRODUCTS) and "fp32" not in name
]


def forget_tables():
    for remembered in tiles.tuned, tiles.table, tiles.matmul_plan:
        remembered.cache_clear()


def descriptor_rows(tile):
    return {name + tiles.DESCRIBED: tile for name in MATMUL_ROWS}


@contextmanager
def table_with(rows, device):
    tiles.use(rows, torch.empty(0, device=device).device)
    try:
        yield
    finally:
        forget_tables()


@contextmanager
def noted_launches():
    """Yields a list, which gets each launch's kernel name and options."""
    noted, call = [], Kernel.__call__

    def noting(self, programs, device, *args, **options):
        if programs:
            noted.append({"name": self.jitted.__name__, "programs": programs, **options})
        call(self, programs, device, *args, **options)

    with mock.patch.object(Kernel, "__call__", noting):
        yield noted
