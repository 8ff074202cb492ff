"""The encoder or the decoder of a model with two stacks, under its checkpoints' names."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ...limits import MAX_LAYERS, MAX_POSITIONS
from ...spaces import TranslationSubnet
from ...types import Config
from ..layers.distances import DistanceTable, bias_by_distance
from ..layers.layer import Layer
from ..layers.layer_stack import LayerStack
from ..layers.packing import PackedBatch, Read, to_device
from ..layers.parts import find, make_norm, place
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import dropped
from .family import DECODER, SIDES, TwoStackFamily


class Stack(LayerStack):
    """Positions, layers and norms. It reads the token table that it is given, which the two stacks
    may share. `tables` are those that lie in this one."""

    def __init__(
        self,
        config: Config,
        family: TwoStackFamily,
        shape: TranslationSubnet,
        side: str,
        tables: Mapping[str, nn.Module],
    ) -> None:
        super().__init__()
        self.config, self._side = config, side
        self._paths, keys = family.roles(config, side), family.keys[side]
        self.max_length = getattr(config, keys.max_length) if keys.max_length else MAX_POSITIONS
        self.has_relative_bias = "head_bias" in self._paths
        self.first_state = 0 if side == DECODER else -MAX_LAYERS - 1
        self._first_position, self._skips_padding = family.first_position, family.skips_padding
        # The config's width, which a narrower subnet's export keeps.
        self._sinusoids, self._sinusoid_width = family.sinusoids, getattr(config, keys.width)
        width, units = getattr(shape, f"{side}_width"), shape.stack_units()[SIDES.index(side)]
        self._output_scale = width**-0.5 if side == DECODER and family.scales_output(config) else 0
        table, layer_config = family.layer(config, side), family.layer_config(config, side)

        def built(role: str) -> nn.Module:
            if role == "layers":
                pairs = zip(family.dims(config, shape, side), units.values(), strict=True)
                return nn.ModuleList(Layer(config, table, layer_config, x, [*n]) for x, n in pairs)
            if role == "positions":
                return ek.SlicedEmbedding(family.first_position + self.max_length, width)
            if role == "head_bias":
                heads = max(counts[0] for counts in units.values())
                return DistanceTable(config.relative_attention_num_buckets, heads)
            return make_norm(table.norm, width, layer_config.norm_eps)

        for name, module in tables.items():
            self.add_module(name, module)
        for role, path in self._paths.items():
            place(self, path, built(role))

    @property
    def blocks(self) -> Sequence[Layer]:
        return find(self, self._paths["layers"])

    @property
    def head_bias(self) -> Tensor | None:
        return find(self, self._paths["head_bias"]).weight if self.has_relative_bias else None

    def relative_bias(self, heads: SizeLike, keys: int) -> Tensor:
        table = find(self, self._paths["head_bias"]).weight
        reach = self.config.relative_attention_max_distance
        return bias_by_distance(table, reach, looks_ahead=self._side != DECODER)

    def embed(
        self,
        table: ek.SlicedEmbedding,
        ids: Tensor,
        positions: Tensor,
        sizes: Sizes,
        rows: SizeLike | None = None,
    ) -> Tensor:
        paths, width, places = self._paths, sizes.hidden_size, None
        x = table(ids, width, rows=rows)
        if isinstance(scale := sizes.embedding_scale, Tensor) or scale:
            x = x * scale
        if "positions" in paths:
            places = find(self, paths["positions"])(
                positions + self._first_position, width, rows=rows
            )
        elif self._sinusoids:
            shape = self._first_position + self.max_length, self._sinusoid_width
            waves = _kept(self._sinusoids, shape, table.weight.dtype, ids.device)
            places = ek.sliced_embedding(positions, waves[self._first_position :], width, rows=rows)
        if "embedding_norm" in paths:
            x = find(self, paths["embedding_norm"])(x, residual=places, width=width, rows=rows)
        elif places is not None:
            x = x + places
        return dropped(x, sizes.embedding_dropout)

    def pack(
        self, table: ek.SlicedEmbedding, ids: Tensor, mask: Tensor, sizes: Sizes, read: Read = "all"
    ) -> tuple[Tensor, PackedBatch]:
        """The first layer's input without padding, and its packing."""
        device, width = table.weight.device, sizes.hidden_size
        batch = PackedBatch(mask, read, width, self.max_length, device, self.has_relative_bias)
        if self._skips_padding:
            positions = batch.positions()
        else:
            positions = to_device(batch.places % ids.size(1), device)
        return self.embed(table, batch.take(ids), positions, sizes, batch.packing.rows), batch

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        if path := self._paths.get("final_norm"):
            x = find(self, path)(x, width=width, rows=rows)
        return x * self._output_scale if self._output_scale else x


@cache
def _kept(
    make: Callable[[int, int], Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    with torch.inference_mode(False):
        return make(*shape).to(device, dtype)
