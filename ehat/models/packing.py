"""Removes a batch's padding once, before the embedding."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ehat_kernels import Size

from ..errors import InputError
from .sizes import SizeLike

Read = Literal["first", "last", "all"] | Tensor
"""The tokens whose output a head reads. A tensor is a mask of the batch's shape."""


class Packing(NamedTuple):
    """Where each sequence lies among the rows of a packed batch."""

    offsets: Tensor
    rows: SizeLike
    key_mask: Tensor | None


class Selection(NamedTuple):
    """Some rows of a packed batch, and their own packing."""

    numbers: Tensor
    packing: Packing
    in_use: Tensor | None = None

    def take(self, x: Tensor) -> Tensor:
        rows = x.index_select(0, self.numbers)
        # The gradients of spare rows are undefined, and must not flow back into real ones.
        return rows if self.in_use is None else rows.where(self.in_use[:, None], 0)


class Rows(NamedTuple):
    """A body's output, with each row's flat place in the padded batch."""

    x: Tensor
    packing: Packing
    places: Tensor

    def padded(self, values: Tensor, attention_mask: Tensor, fill: float) -> Tensor:
        """[batch, length, width] from a value for each row."""
        flat = values.new_zeros(attention_mask.numel(), values.size(1))
        spread = flat.index_copy(0, self.places, values).unflatten(0, attention_mask.shape)
        return spread.where(attention_mask[..., None] != 0, fill)


class PackedBatch:
    """On a GPU, or where the `width` is a `Size`, token counts stay device data, so that nothing
    waits for them. `places` then goes on through the padding, to the batch's capacity."""

    def __init__(
        self, attention_mask: Tensor, read: Read, width: SizeLike, max_length: int
    ) -> None:
        self._real = real = attention_mask != 0
        count, length, device = *real.shape, real.device
        if not 1 <= length <= max_length:
            raise InputError(f"the input is {length} tokens long, but 1 to {max_length} fit")
        on_device = counts_on_device(width, device)
        # A token that is read is computed even where it is padding, but never attended to.
        kept = real | (
            read if isinstance(read, Tensor) else torch.arange(length, device=device) == 0
        )
        self.places, offsets, rows = _gather(kept.flatten(), kept.sum(1), on_device)
        self.packing = Packing(offsets, rows, real.take(self.places))
        self.selection: Selection | None = None
        if isinstance(read, Tensor):
            chosen = read.take(self.places)
            numbers, offsets, rows = _gather(chosen, read.sum(1), on_device)
            in_use = chosen.take(numbers) if on_device else None
            self.selection = Selection(numbers, Packing(offsets, rows, None), in_use)
        elif read != "all":
            singles = torch.arange(count + 1, dtype=torch.int32, device=device)
            rows = Size(singles[-1], count) if on_device else count
            numbers = offsets[:-1] if read == "first" else offsets[1:] - 1
            self.selection = Selection(numbers.long(), Packing(singles, rows, None))

    def positions(self) -> Tensor:
        """For each row, the real tokens before it in its sequence."""
        return (self._real.cumsum(1) - 1).clamp(min=0).take(self.places)

    def read_rows(self, x: Tensor) -> Rows:
        if self.selection is None:
            return Rows(x, self.packing, self.places)
        return Rows(x, self.selection.packing, self.places.take(self.selection.numbers))


def counts_on_device(width: SizeLike, device: torch.device) -> bool:
    return isinstance(width, Size) or device.type != "cpu"


def _gather(kept: Tensor, lengths: Tensor, on_device: bool) -> tuple[Tensor, Tensor, SizeLike]:
    """The numbers of the kept entries, the sequences' offsets among them, and their count."""
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    numbers = torch.argsort((~kept).to(torch.uint8), stable=True)
    if on_device:
        return numbers, offsets, Size(offsets[-1], len(numbers))
    rows = int(offsets[-1])
    return numbers[:rows], offsets, rows
