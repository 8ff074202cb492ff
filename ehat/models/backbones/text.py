"""The backbone of a model that reads token ids."""

from typing import TypeVar

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ...errors import InputError
from ...limits import MAX_POSITIONS
from ...spaces import Subnet
from ...types import Config
from ..inputs import Inputs
from ..layers.captured import CapturedOutputs
from ..layers.distances import DistanceTable
from ..layers.hooks import is_plain
from ..layers.packing import PackedBatch, Read, Rows, to_device
from ..layers.parts import find
from ..layers.planned_embedding import embed_planned
from ..layers.sizes import ModelCounts, SizeLike, Sizes
from ..layers.sublayers import dropped
from .base import Backbone, wants_states

_TABLES = "tokens", "positions", "types"
Width = TypeVar("Width", bound=SizeLike)


class TextBackbone(Backbone):
    """Tables of tokens, and of positions and types where the family has them, under the layers."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        family, per_layer = self.family, self._layer_configs
        self.max_length = min(family.max_positions(config), MAX_POSITIONS)
        # Where distances count, padding between tokens must stay.
        has_windows = any(layer.rotary and layer.attention_options.window for layer in per_layer)
        self._keeps_gaps = "head_bias" in family.backbone or has_windows
        self.has_relative_bias = family.relative_bias is not None
        self._position_rows = self.max_length if "positions" in family.backbone else 0
        self.token_types = config.type_vocab_size if "types" in family.backbone else 0
        self.fixed_embedding_size = family.fixed_embedding_size(config)
        self._padding_position = None
        if family.positions == "after_padding":
            if config.pad_token_id is None or config.pad_token_id < 0:
                raise InputError("the model has no pad_token_id, from which its positions count")
            self._padding_position = config.pad_token_id
            self.max_length -= config.pad_token_id + 1
        self._add_parts()

    def _built(self, role: str) -> nn.Module | None:
        config, hidden = self.config, self.full_subnet.hidden_size
        width = self.embedding_width(hidden)
        if role == "embedding_projection":
            return ek.SlicedLinear(width, hidden) if self.fixed_embedding_size else None
        if role == "embedding_norm":
            return self._new_norm(width)
        if role == "head_bias":
            heads = max(self.full_subnet.num_heads)
            return DistanceTable(config.relative_attention_num_buckets, heads)
        if role not in _TABLES:
            return super()._built(role)
        pad_id = config.pad_token_id if self.family.has_padding_token else None
        rows, padding = {
            "tokens": (config.vocab_size, pad_id),
            "positions": (self._position_rows, self._padding_position),
            "types": (self.token_types, None),
        }[role]
        return ek.SlicedEmbedding(rows, width, padding)

    @property
    def token_embedding(self) -> ek.SlicedEmbedding:
        return find(self, self.family.backbone["tokens"])

    def embedding_width(self, hidden_size: Width) -> Width | int:
        """The part of the tables that a subnet of that hidden size reads."""
        return self.fixed_embedding_size or hidden_size

    def embedding_channels(self) -> list[tuple[Tensor, int]]:
        paths = self.family.backbone
        if self.fixed_embedding_size:
            return [(x, 0) for x in find(self, paths["embedding_projection"]).parameters()]
        return [(find(self, paths[role]).weight, 1) for role in _TABLES if role in paths]

    def forward(
        self,
        inputs: Inputs,
        sizes: Sizes,
        read: Read,
        captured: CapturedOutputs | None,
        output_hidden_states: bool | None,
    ) -> Rows:
        """Encodes a batch. Without hidden states, the last layer computes only what is `read`."""
        with_states = wants_states(self.config, output_hidden_states)
        device, width = self.token_embedding.weight.device, sizes.hidden_size
        batch = PackedBatch(inputs.mask, read, width, self.max_length, device, self._keeps_gaps)
        types = None if inputs.types is None else batch.take(inputs.types)
        positions, count = self._positions(inputs, batch), batch.packing.rows
        if inputs.embeds is None:
            tokens = batch.take(inputs.ids)
            x = self._planned(tokens, positions, sizes, count, types)
        else:
            tokens, x = self._packed_embeds(inputs.embeds, batch, self.embedding_width(width)), None
        if x is None:
            x = self.embed(tokens, positions, sizes, count, types)
        rows = self.run_packed(x, batch, sizes, captured, with_states, positions=positions)
        if rows.hidden_states is None:
            return rows
        whole = Rows(x, batch.packing, batch.places)
        padded = (whole.padded(state, inputs.mask, fill=0) for state in rows.hidden_states)
        return rows._replace(hidden_states=tuple(padded))

    def _planned(
        self, ids: Tensor, positions: Tensor, sizes: Sizes, rows: SizeLike, types: Tensor | None
    ) -> Tensor | None:
        """What `embed` gives, by a launch plan. It is None where no plan serves."""
        paths, indices = self.family.backbone, {"tokens": ids, "positions": positions}
        if "embedding_norm" not in paths or "positions" not in paths or self.fixed_embedding_size:
            return None
        if self.token_types:
            indices["types"] = torch.zeros_like(positions) if types is None else types
        lookups = {role: (find(self, paths[role]), index) for role, index in indices.items()}
        return embed_planned(lookups, find(self, paths["embedding_norm"]), sizes, rows)

    def embed(
        self,
        ids: Tensor,
        positions: Tensor,
        sizes: Sizes,
        rows: SizeLike | None = None,
        types: Tensor | None = None,
    ) -> Tensor:
        """The first layer's input. The `ids` may be their vectors already."""
        paths, table = self.family.backbone, self.token_embedding
        width = self.embedding_width(sizes.hidden_size)
        x, places = ids if ids.is_floating_point() else table(ids, width, rows=rows), None
        if self.family.scales_embeddings and x is not ids:
            x = x * sizes.embedding_scale
        if self.token_types:
            kinds = torch.zeros_like(positions) if types is None else types
            typed = find(self, paths["types"])(kinds, width, rows=rows)
            # In place where nobody else can hold it, since a CPU must clear a new tensor's pages.
            is_new = x is not ids and x.dtype == typed.dtype and is_plain(table, ek.SlicedEmbedding)
            x = x.add_(typed) if is_new else x + typed
        if "positions" in paths:
            places = find(self, paths["positions"])(positions, width, rows=rows)
        if "embedding_norm" in paths:
            x = find(self, paths["embedding_norm"])(x, residual=places, width=width, rows=rows)
        elif places is not None:
            x = x + places
        # A GPT has no table of its own for types, and BLOOM ignores them.
        if types is not None and self.family.is_causal and "positions" in paths:
            x = x + table(types, width, rows=rows)
        x = dropped(x, sizes.embedding_dropout)
        if self.fixed_embedding_size:
            project = find(self, paths["embedding_projection"])
            x = project(x, sizes.hidden_size, in_features=width, rows=rows).to(x.dtype)
        return x

    @property
    def head_bias(self) -> Tensor | None:
        path = self.family.backbone.get("head_bias")
        return None if path is None else find(self, path).weight

    def relative_bias(self, heads: SizeLike, keys: int) -> Tensor:
        paths, make = self.family.backbone, self.family.relative_bias
        assert make is not None
        table = find(self, paths.get("head_bias", paths["tokens"])).weight
        return make(table, heads, min(keys, self.max_length))

    def _packed_embeds(self, embeds: Tensor, batch: PackedBatch, width: SizeLike) -> Tensor:
        used = width if isinstance(width, int) else width.capacity
        whole = self.token_embedding.embedding_dim
        if embeds.size(2) not in (used, whole) or not embeds.is_floating_point():
            raise InputError(
                f"inputs_embeds has {embeds.size(2)} channels of {embeds.dtype}, but the model "
                f"takes {whole} floats"
            )
        rows = (
            embeds[..., :used].flatten(0, 1).index_select(0, to_device(batch.places, embeds.device))
        )
        return to_device(rows, self.token_embedding.weight.device)

    def _positions(self, inputs: Inputs, batch: PackedBatch) -> Tensor:
        input_ids = inputs.ids
        if inputs.positions is not None:
            if not self._position_rows and not self.rotaries:
                raise InputError(f"a {self.config.model_type} model has no position_ids")
            return batch.take(inputs.positions)
        if self.family.positions == "real_tokens":
            return batch.positions()
        if (padding := self._padding_position) is None:
            return to_device(batch.places % input_ids.size(1), self.token_embedding.weight.device)
        is_token = input_ids != padding
        return batch.take(is_token.cumsum(1) * is_token + padding)

    def costs(self, subnet: Subnet, length: int) -> ModelCounts:
        config, family, hidden = self.config, self.family, subnet.hidden_size
        layers, width = super().costs(subnet, length), self.embedding_width(hidden)
        norm = width if "embedding_norm" in family.backbone else 0
        projection = (width + 1) * hidden if self.fixed_embedding_size else 0
        tables = width * (config.vocab_size + self._position_rows + self.token_types)
        if "head_bias" in family.backbone:
            tables += config.relative_attention_num_buckets * max(subnet.num_heads)
        return ModelCounts(
            parameters=layers.parameters + family.layer.norm_tensors * norm + projection,
            tables=tables,
            macs=layers.macs + length * (norm + projection),
        )
