"""A packed batch's layout, known on the host as well as on the device."""

import operator
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Padding(NamedTuple):
    """The indices that turn packed rows into a batch that is padded on the right, and back."""

    rows: Tensor  # for each slot; padding repeats its sequence's first row
    slots: Tensor  # for each row
    real: Tensor  # [sequences, longest]


class Offsets:
    """The `offsets` of sequences with these lengths, for attention that never waits for a GPU.

    `values` holds them on the device. With a tensor alone, torch's fused attention would have to
    read the longest length back.
    """

    def __init__(self, lengths: Iterable[int], device: torch.device | str) -> None:
        self.lengths = [*map(operator.index, lengths)]
        self.shortest, self.longest = min(self.lengths, default=0), max(self.lengths, default=0)
        if self.shortest < 0:
            raise ValueError(f"a sequence's length must be at least 0, not {self.shortest}")
        ends = [0, *accumulate(self.lengths)]
        self.rows = ends[-1]
        self.values = uploaded(torch.tensor(ends, dtype=torch.int32, device="cpu"), device)

    @cached_property
    def padding(self) -> Padding:
        lengths = torch.tensor(self.lengths, dtype=torch.int64, device="cpu")[:, None]
        places = torch.arange(self.longest, device="cpu")
        real = places < lengths
        rows = (lengths.cumsum(0) - lengths + places * real).flatten()
        slots = real.flatten().nonzero()[:, 0]
        return Padding(*(uploaded(x, self.values.device) for x in (rows, slots, real)))


def uploaded(x: Tensor, device: torch.device | str) -> Tensor:
    """Copies a tensor to a device through pinned memory, so that the host need not wait."""
    is_pinned = torch.device(device).type == "cuda"
    return (x.pin_memory() if is_pinned else x).to(device, non_blocking=True)
