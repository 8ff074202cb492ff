"""Embeddings and layers as a family's table describes them: all of a model but its head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ..errors import InputError
from ..spaces import Subnet
from ..types import Config
from .configs import check_parameter_count
from .families import FAMILIES
from .family import Family
from .layer import Layer
from .packing import PackedBatch, Read, Rows, placed
from .parts import Dims, find, place
from .sizes import Costs, SizeLike, Sizes
from .sublayers import dropped
from .trace import Trace
from .transformer import Transformer


class Body(Transformer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, family = config, FAMILIES[config.model_type]
        self.full_subnet, self.max_length = family.shape(config), config.max_position_embeddings
        self.token_types = config.type_vocab_size if "types" in family.body else 0
        self._padding_position = None
        if family.positions == "after_padding":
            if config.pad_token_id is None or config.pad_token_id < 0:
                raise InputError("the model has no pad_token_id, from which its positions count")
            self._padding_position = config.pad_token_id
            self.max_length -= config.pad_token_id + 1
        check_parameter_count(self.costs(self.full_subnet, 0).all_parameters)
        for role, path in family.body.items():
            place(self, path, self._built(role))

    def _built(self, role: str) -> nn.Module:
        config, family, hidden = self.config, self.family, self.full_subnet.hidden_size
        if role == "layers":
            return nn.ModuleList(
                Layer(
                    config,
                    family.layer,
                    family.style(config, n),
                    Dims(hidden, width, ffn),
                    [h, ffn],
                )
                for n, h, width, ffn in self.full_subnet.layer_shapes()
            )
        if role.endswith("_norm"):
            return ek.SlicedLayerNorm(hidden, family.style(config).norm_eps)
        rows, padding = {
            "words": (config.vocab_size, config.pad_token_id if family.has_padding_word else None),
            "positions": (config.max_position_embeddings, self._padding_position),
            "types": (self.token_types, None),
        }[role]
        return ek.SlicedEmbedding(rows, hidden, padding)

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def blocks(self) -> Sequence[Layer]:
        return find(self, self.family.body["layers"])

    @property
    def word_table(self) -> ek.SlicedEmbedding:
        return find(self, self.family.body["words"])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None,
        sizes: Sizes,
        read: Read,
        trace: Trace | None,
        with_states: bool = False,
    ) -> Rows:
        """The last layer computes only the rows that are `read`, unless all states are wanted."""
        device = self.word_table.weight.device
        batch = PackedBatch(attention_mask, read, sizes.hidden_size, self.max_length, device)
        ids, positions = batch.take(input_ids), self._positions(input_ids, batch)
        types = None if token_type_ids is None else batch.take(token_type_ids)
        x = self.embed(ids, positions, sizes, batch.packing.rows, types)
        rows = self.run_packed(x, batch, sizes, trace, with_states)
        if rows.hidden_states is None:
            return rows
        whole = Rows(x, batch.packing, batch.places)
        padded = (whole.padded(state, attention_mask, 0) for state in rows.hidden_states)
        return rows._replace(hidden_states=tuple(padded))

    def embed(
        self,
        ids: Tensor,
        positions: Tensor,
        sizes: Sizes,
        rows: SizeLike | None = None,
        types: Tensor | None = None,
    ) -> Tensor:
        paths, width, words = self.family.body, sizes.hidden_size, self.word_table
        x = words(ids, width, rows=rows)
        if self.token_types:
            kinds = torch.zeros_like(ids) if types is None else types
            x = x + find(self, paths["types"])(kinds, width, rows=rows)
        places = find(self, paths["positions"])(positions, width, rows=rows)
        if "embedding_norm" in paths:
            x = find(self, paths["embedding_norm"])(x, residual=places, width=width, rows=rows)
        else:
            x = x + places
        if types is not None and self.family.is_causal:  # a GPT has no table of its own for them
            x = x + words(types, width, rows=rows)
        return dropped(x, sizes.embedding_dropout)

    def _positions(self, input_ids: Tensor, batch: PackedBatch) -> Tensor:
        if self.family.positions == "real_tokens":
            return batch.positions()
        if (padding := self._padding_position) is None:
            return placed(batch.places % input_ids.size(1), self.word_table.weight.device)
        is_token = input_ids != padding
        return batch.take(is_token.cumsum(1) * is_token + padding)

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        path = self.family.body.get("final_norm")
        return x if path is None else find(self, path)(x, width=width, rows=rows)

    def costs(self, subnet: Subnet, length: int) -> Costs:
        config, table, hidden = self.config, self.family.layer, subnet.hidden_size
        layers = [Dims(hidden, s.attention_width, s.ffn_size) for s in subnet.layer_shapes()]
        norms = hidden * sum(role.endswith("_norm") for role in self.family.body)
        return Costs(
            parameters=2 * norms + sum(map(table.count_parameters, layers)),
            tables=hidden * (config.vocab_size + config.max_position_embeddings + self.token_types),
            macs=length * norms + sum(table.count_macs(dims, length) for dims in layers),
        )
