"""`auto` on a processor with AMX, whose tile units beat any AVX-512 kernel in bf16."""

import torch
from torch import Tensor

from ..size import read
from .interface import AttentionSpec, Kernels, LinearSpec
from .library import LibraryKernels

AMX_ROWS = 32  # with fewer, the library's calls cost more than the tiles gain (bench/test_amx.py)


def has_amx() -> bool:
    """Whether this process may use AMX. It must first ask Linux, and a sandbox may say no."""
    is_there = torch.cpu._is_amx_tile_supported() and torch.backends.mkldnn.is_available()
    return bool(is_there and torch.cpu._init_amx())


class AmxAuto(LibraryKernels):
    def for_product(self, spec: LinearSpec, for_backward: bool) -> Kernels:
        return (
            self if spec.dtype == torch.bfloat16 and read(spec.rows) >= AMX_ROWS else self._native
        )

    def for_attention(self, spec: AttentionSpec, q: Tensor) -> Kernels:
        return self._native
