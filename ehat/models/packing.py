"""Removes a batch's padding once, before the embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from ehat_kernels import Size

from .sizes import SizeLike


class Packing(NamedTuple):
    """Where each sequence lies among the rows of a packed batch."""

    offsets: Tensor
    rows: SizeLike
    key_mask: Tensor | None

    def first_rows(self, x: Tensor) -> tuple[Tensor, "Packing"]:
        """The first row of each sequence, and their own packing."""
        count = len(self.offsets) - 1
        offsets = torch.arange(count + 1, dtype=torch.int32, device=x.device)
        rows = Size(offsets[-1], count) if isinstance(self.rows, Size) else count
        return x.index_select(0, self.offsets[:-1]), Packing(offsets, rows, None)


def pack(attention_mask: Tensor, on_device: bool) -> tuple[Tensor, Packing]:
    """The flat places of the tokens to compute, and their packing.

    With `on_device` the token count stays device data, so that nothing waits for it. The places
    then go on through the padding, to the batch's capacity.
    """
    real = attention_mask != 0
    # Classifiers read column 0 even where it is padding, so it is computed, but never attended to.
    kept = real | (torch.arange(real.size(1), device=real.device) == 0)
    offsets = torch.nn.functional.pad(kept.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    places = torch.argsort((~kept).flatten().to(torch.uint8), stable=True)
    rows: SizeLike
    if on_device:
        rows = Size(offsets[-1], len(places))
    else:
        rows = int(offsets[-1])
        places = places[:rows]
    return places, Packing(offsets, rows, real.take(places))
