"""`Case` and `Row`, on which the tuning of the matmuls and of attention is built."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.triton.tables import Candidate
from ..check.compare import assert_accurate
from ..size import Size

UNTOUCHED = 7.0  # fills the outputs, since NaN would hide a store of NaN


class Output(NamedTuple):
    buffer: Tensor
    block: tuple[int, ...]  # the active one
    outside: float = UNTOUCHED  # what the rest must hold after the call


class Case:
    """A call of the kernels as a graph makes it: sizes on the device, and buffers at capacity."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.outputs: dict[str, Output] = {}
        self._generator = torch.Generator(device).manual_seed(0)

    def run(self) -> None:
        """Launches eHAT's kernels."""
        raise NotImplementedError

    def run_library(self) -> object:
        """The same work by cuBLAS or SDPA. Only cases of the timed variant need support it."""
        raise NotImplementedError

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """The outputs' active blocks, by plain PyTorch in that dtype."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises `AssertionError` for a wrong result, or a store outside the active block."""
        for output in self.outputs.values():
            output.buffer.fill_(UNTOUCHED)
        self.run()
        for (name, output), plain, exact in zip(self.outputs.items(), *self._expected, strict=True):
            got = leading(output.buffer, output.block)
            assert_accurate(name, got, plain.to(got.dtype), exact, self.dtype)
            is_changed = output.buffer != output.outside
            leading(is_changed, output.block).fill_(False)
            if is_changed.any():
                raise AssertionError(f"{name} is wrong outside its active block")

    @cached_property
    def _expected(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return self.reference(self.dtype), self.reference(torch.float64)

    def size(self, value: int, capacity: int, multiple: int = 1) -> Size:
        return Size(torch.tensor(value, dtype=torch.int32, device=self.device), capacity, multiple)

    def input(self, whole: Sequence[int], block: Sequence[int], scale: float = 1.0) -> Tensor:
        """Random in the active block, and NaN around it."""
        x = torch.full(whole, torch.nan, dtype=self.dtype, device=self.device)
        leading(x, block).normal_(std=scale, generator=self._generator)
        return x

    def output(
        self,
        name: str,
        whole: Sequence[int],
        block: Sequence[int],
        dtype: torch.dtype | None = None,
        outside: float = UNTOUCHED,
    ) -> Tensor:
        buffer = torch.zeros(whole, dtype=dtype or self.dtype, device=self.device)
        self.outputs[name] = Output(buffer, tuple(block), outside)
        return buffer


def leading(x: Tensor, block: Sequence[int]) -> Tensor:
    return x[tuple(map(slice, block))]


CaseMaker = Callable[[], Case]
Overrides = Mapping[str, Candidate | None]  # by row of the tile table


class Row(NamedTuple):
    """A row of the tile table, and how to try a candidate for it."""

    name: str
    kernel: str  # rows of one kernel share their candidates' checks
    candidates: Sequence[Candidate]
    overrides: Callable[[Candidate | None], Overrides]  # these make every case use a candidate
    checks: dict[str, list[CaseMaker]]  # by compiled variant, of which the first is timed
    workloads: list[CaseMaker]
    baseline: str | None = None  # a row without a default must beat that one's winner
