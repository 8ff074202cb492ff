"""DeBERTa's backbone: a table of distances that all layers share, and in v2 a convolution."""

import math
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...spaces import Subnet
from ...types import Config
from ..layers.disentangled import gathered, masked, spread
from ..layers.packing import Distances, PackedBatch, Tokens, to_device
from ..layers.parts import find
from ..layers.sizes import ModelCounts, Sizes
from ..layers.sublayers import dropped
from .text import DistanceTable, TextBackbone


class Convolution(nn.Conv1d):
    """A convolution along the text, on the leading channels."""

    def forward(self, input: Tensor) -> Tensor:
        width = input.size(2)
        assert self.bias is not None
        return F.conv1d(input.mT, self.weight[:width, :width], self.bias[:width], padding="same").mT


class DebertaBackbone(TextBackbone):
    """Tokens without positions, under layers whose attention reads their distances."""

    @property
    def _kernel_size(self) -> int:
        return max(getattr(self.config, "conv_kernel_size", 0), 0)

    def _built(self, role: str) -> nn.Module | None:
        hidden = self.full_subnet.hidden_size
        if role == "distances":
            return DistanceTable(2 * _reach(self.config)[0], hidden)
        if role.startswith("convolution") and not self._kernel_size:
            return None
        if role == "convolution":
            return Convolution(hidden, hidden, self._kernel_size)
        return super()._built(role)

    def _part(self, role: str) -> Any:
        return find(self, self.family.backbone[role])

    def embedding_channels(self) -> list[tuple[Tensor, int]]:
        channels = [*super().embedding_channels(), (self._part("distances").weight, 1)]
        along_outputs = ["distance_norm"]
        if self._kernel_size:
            along_outputs += "convolution", "convolution_norm"
            channels.append((self._part("convolution").weight, 1))
        return channels + [(x, 0) for role in along_outputs for x in self._part(role).parameters()]

    def _tokens_of(self, x: Tensor, batch: PackedBatch, sizes: Sizes) -> Tokens:
        real, places = (to_device(part, x.device) for part in (batch.real, batch.places))
        length, width = real.size(1), sizes.hidden_size
        first, count, rows = _rows_by_distance(length, *_reach(self.config), x.device)
        table = self._part("distances").weight[first : first + count, : x.size(1)]
        columns = torch.arange(length, device=x.device)
        distances = Distances(
            table=self._part("distance_norm")(masked(table, None, width), width=width),
            buckets=rows.take(columns[:, None] - columns + length - 1),
            places=places,
            rows=batch.packing.rows,
            real=real,
        )
        convolve = partial(self._convolved, x, distances, sizes) if self._kernel_size else None
        return Tokens(width, *batch.packing, distances=distances, after_first_layer=convolve)

    def _convolved(self, embedded: Tensor, distances: Distances, sizes: Sizes, x: Tensor) -> Tensor:
        width = sizes.hidden_size
        padded = spread(embedded, distances, width) * distances.real[..., None]
        change = gathered(self._part("convolution")(padded), distances, width)
        activation = F.gelu if getattr(self.config, "conv_act", "tanh") == "gelu" else torch.tanh
        change = activation(dropped(change, sizes.embedding_dropout))
        return self._part("convolution_norm")(change, residual=x, width=width, rows=distances.rows)

    def costs(self, subnet: Subnet, length: int) -> ModelCounts:
        costs, hidden = super().costs(subnet, length), subnet.hidden_size
        rows = 2 * _reach(self.config)[0]
        convolution = hidden * (self._kernel_size * hidden + 3) if self._kernel_size else 0
        attention = sum(shape.attention_width for shape in subnet.layer_shapes())
        terms = 2 * attention * min(2 * length - 1, rows) * (hidden + length) if length else 0
        return ModelCounts(
            parameters=costs.parameters + 2 * hidden + convolution,
            tables=costs.tables + rows * hidden,
            macs=costs.macs + length * convolution + terms,
        )


def _reach(config: Config) -> tuple[int, int | None]:
    """The table's rows on each side, and the distance that they reach if far ones share rows."""
    farthest = config.max_relative_positions
    farthest = farthest if farthest > 0 else config.max_position_embeddings
    buckets = getattr(config, "position_buckets", -1)
    return (buckets, farthest) if buckets > 0 else (farthest, None)


@cache
def _rows_by_distance(
    length: int, side: int, farthest: int | None, device: torch.device
) -> tuple[int, int, Tensor]:
    """The first and the number of the table's rows that such a text needs, and among those the row
    of each distance from `1 - length` up. Beyond half a side, buckets widen logarithmically."""
    with torch.inference_mode(False):
        behind = torch.arange(1 - length, length, device="cpu")
        if farthest is not None:
            exact = side // 2
            steps = (behind.abs().clamp(min=exact) / exact).log() / math.log((farthest - 1) / exact)
            far = (steps * (exact - 1)).ceil().long() + exact
            behind = behind.where(behind.abs() <= exact, far * behind.sign())
        rows = (behind + side).clamp(0, 2 * side - 1)
        first, last = int(rows[0]), int(rows[-1])
        return first, last - first + 1, (rows - first).to(device)
