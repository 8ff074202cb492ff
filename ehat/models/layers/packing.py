"""Removes a batch's padding once, before the embedding."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ehat_kernels import Offsets, Size, sliced_embedding

from ...errors import InputError
from .rotary import Rotary
from .sizes import SizeLike

Read = Literal["first", "last", "all"] | Tensor
"""The tokens whose output a head reads. A tensor is a mask of the batch's shape."""


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, without waiting for a GPU on the way there."""
    if x.device == device:
        return x
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


class Packing(NamedTuple):
    """Where each sequence lies among the rows of a packed batch."""

    offsets: Offsets | Tensor
    rows: SizeLike
    key_mask: Tensor | None

    @property
    def starts(self) -> Tensor:
        return self.offsets.values if isinstance(self.offsets, Offsets) else self.offsets


class Selection(NamedTuple):
    """Some rows of a packed batch, and their own packing."""

    numbers: Tensor
    packing: Packing
    in_use: Tensor | None = None

    def take(self, x: Tensor) -> Tensor:
        # torch's gradient would take fresh pages for all the other rows, which a CPU must clear.
        is_lookup = x.requires_grad and x.is_cpu and x.dim() == 2 and len(x) > 0
        rows = sliced_embedding(self.numbers, x) if is_lookup else x.index_select(0, self.numbers)
        # The gradients of spare rows are undefined, and must not flow back into real ones.
        return rows if self.in_use is None else rows.where(self.in_use[:, None], 0)


class Distances(NamedTuple):
    """What DeBERTa's attention knows of a batch's positions."""

    table: Tensor  # a vector for each bucket of distances that occurs
    buckets: Tensor  # the table's row for each query and key, as [length, length]
    places: Tensor  # of each packed row, in the flat padded batch
    rows: SizeLike
    real: Tensor  # [batch, length]


class Tokens(NamedTuple):
    """Which part of a layer's input is in use. Without offsets it is [rows, tokens, width]."""

    width: SizeLike
    offsets: Offsets | Tensor | None = None
    rows: SizeLike | None = None
    key_mask: Tensor | None = None
    read: Selection | None = None  # the rows whose output is wanted, if not all
    bias: Callable[[SizeLike, int], Tensor] | None = None  # by distance, for these heads and keys
    cos_sin: Mapping[Rotary, Tensor] | None = None  # of each row
    distances: Distances | None = None
    after_first_layer: Callable[[Tensor], Tensor] | None = None  # DeBERTa-v2's convolution
    recomputes_ffn: bool = False  # its first product, in the backward pass, to save memory

    def after_reading(self) -> "Tokens":
        return self if self.read is None else Tokens(self.width, *self.read.packing)


class Memory(NamedTuple):
    """Packed rows that other rows attend to."""

    x: Tensor
    tokens: Tokens


class Rows(NamedTuple):
    """A backbone's output, with each row's flat place in the padded batch."""

    x: Tensor
    packing: Packing
    places: Tensor
    hidden_states: tuple[Tensor, ...] | None = None

    def take(self, values: Tensor) -> Tensor:
        """Each row's entry in a tensor of the padded batch's shape."""
        return _taken(values, self.places, self.x.device)

    def padded(self, values: Tensor, attention_mask: Tensor, fill: float) -> Tensor:
        """Spreads a vector for each row over [batch, length, width]."""
        places, real = (to_device(x, values.device) for x in (self.places, attention_mask != 0))
        flat = values.new_zeros(real.numel(), values.size(1))
        spread = flat.index_copy(0, places, values).unflatten(0, real.shape)
        return spread.where(real[..., None], fill)


class PackedBatch:
    """A batch's tokens as one matrix of rows, without padding.

    They are counted on the host, which waits for a GPU only if the batch is already there. In a
    graph the counts stay device data, and `places` goes on through the padding, to the capacity.
    """

    def __init__(
        self,
        attention_mask: Tensor,
        read: Read,
        width: SizeLike,
        max_length: int,
        device: torch.device,
        keeps_gaps: bool = False,
    ) -> None:
        """`keeps_gaps` leaves padding between tokens in place, so that their distances hold."""
        if not 1 <= (length := attention_mask.size(1)) <= max_length:
            raise InputError(f"the input is {length} tokens long, but 1 to {max_length} fit")
        self._device, self._on_device = device, counts_on_device(width, device)
        counter = device if self._on_device else torch.device("cpu")
        self.real = to_device(attention_mask != 0, counter)
        self.selection: Selection | None = None
        self.reads_last = isinstance(read, str) and read == "last"
        home = device if self._on_device else attention_mask.device
        if self._on_device or isinstance(read, Tensor) or not self.real.all():
            self._drop_padding(read, keeps_gaps, home)
        else:
            self._keep_all(read, home)

    def _keep_all(self, read: Read, home: torch.device) -> None:
        """What `_drop_padding` gives where there is none, in a quarter of the operators."""
        (count, length), device = self.real.shape, self._device
        self.packing = Packing(Offsets([length] * count, device), count * length, None)
        self.places = self._read_places = torch.arange(count * length, device=home)
        if read != "all":
            first = length - 1 if self.reads_last else 0
            self._read_places = torch.arange(first, first + count * length, length, device=home)
            packing = Packing(Offsets([1] * count, device), count, None)
            self.selection = Selection(to_device(self._read_places, device), packing)

    def _drop_padding(self, read: Read, keeps_gaps: bool, home: torch.device) -> None:
        real, device = self.real, self._device
        # A token that is read is computed even where it is padding, but never attended to.
        if isinstance(read, Tensor):
            kept = real | (read := to_device(read, real.device))
        else:  # no sequence is left empty
            kept = real.clone()
            kept[:, 0] |= True if read == "first" else ~real.any(1)
        if keeps_gaps:
            kept = (kept.cumsum(1) > 0) & (kept.flip(1).cumsum(1).flip(1) > 0)
        places, self.packing = self._gather(kept.flatten(), lengths := kept.sum(1))
        key_mask = real.take(places)
        if self._on_device or not key_mask.all():
            self.packing = self.packing._replace(key_mask=to_device(key_mask, device))
        self.places = self._read_places = to_device(places, home)

        if isinstance(read, Tensor):
            chosen = read.take(places)
            numbers, packing = self._gather(chosen, read.sum(1))
            in_use = chosen.take(numbers) if self._on_device else None
        elif read != "all":
            ends, in_use = lengths.cumsum(0), None
            numbers = ends - lengths if read == "first" else ends - 1
            packing = self._packing(torch.ones_like(lengths), len(lengths))
        else:
            return
        self.selection = Selection(to_device(numbers, device), packing, in_use)
        self._read_places = to_device(places.take(numbers), home)

    def take(self, values: Tensor) -> Tensor:
        """Each row's entry in a tensor of the padded batch's shape."""
        return _taken(values, self.places, self._device)

    def positions(self) -> Tensor:
        """Counts, for each row, the real tokens before it in its sequence."""
        return self.take((self.real.cumsum(1) - 1).clamp(min=0))

    def read_rows(self, x: Tensor) -> Rows:
        return Rows(x, (self.selection or self).packing, self._read_places)

    def _gather(self, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Packing]:
        """The numbers of the kept entries, and how the sequences lie among them."""
        if self._on_device:
            numbers = torch.argsort((~kept).to(torch.uint8), stable=True)
        else:
            numbers = kept.nonzero()[:, 0]
        return numbers, self._packing(lengths, len(numbers))

    def _packing(self, lengths: Tensor, rows: int) -> Packing:
        if not self._on_device:
            return Packing(Offsets(lengths.tolist(), self._device), rows, None)
        offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        return Packing(offsets, Size(offsets[-1], rows), None)


def counts_on_device(width: SizeLike, device: torch.device) -> bool:
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return is_captured or isinstance(width, Size)


def _taken(values: Tensor, places: Tensor, device: torch.device) -> Tensor:
    return to_device(to_device(values, places.device).take(places), device)
