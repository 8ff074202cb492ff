"""One stack of layers between embeddings and a head: what BERT and GPT share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import ehat_kernels as ek

from ..spaces import Subnet
from .configs import check_parameter_count
from .layer import Block, block_macs, block_parameters
from .packing import PackedBatch, Read, Rows
from .sizes import DropoutRates, SizeLike, Sizes
from .trace import State, Trace


class Body(nn.Module):
    """A family adds its modules under the names of Hugging Face's checkpoints, and says how it
    names and computes the parts of each task's head."""

    prefix: str
    ffn_key = "intermediate_size"
    pooled_token: Read = "first"
    token_types = 0

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        if hasattr(config, "ehat_shape"):
            self.full_subnet = Subnet(**config.ehat_shape)
        else:
            depth, hidden = config.num_hidden_layers, config.hidden_size
            ffn_size = getattr(config, self.ffn_key) or 4 * hidden
            self.full_subnet = Subnet(
                hidden, [config.num_attention_heads] * depth, [ffn_size] * depth
            )
        check_parameter_count(self.count_parameters(self.full_subnet, embeddings=True))

    @property
    def blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    @property
    def word_table(self) -> ek.SlicedEmbedding:
        raise NotImplementedError

    @property
    def max_length(self) -> int:
        return int(self.config.max_position_embeddings)

    def embed(
        self, input_ids: Tensor, token_type_ids: Tensor | None, batch: PackedBatch, sizes: Sizes
    ) -> Tensor:
        raise NotImplementedError

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike) -> Tensor:
        return x

    def dropout_rates(self) -> DropoutRates:
        raise NotImplementedError

    def add_classifier(self, model: Any) -> None:
        raise NotImplementedError

    def pool(self, model: Any, x: Tensor, sizes: Sizes) -> Tensor:
        """The features of each sequence."""
        return x

    def class_layer(self, model: Any) -> ek.SlicedLinear:
        raise NotImplementedError

    def classifier_costs(self, hidden: int) -> tuple[int, int]:
        """Its parameters and multiply-adds."""
        raise NotImplementedError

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
        width, device = sizes.hidden_size, self.word_table.weight.device
        batch = PackedBatch(attention_mask, read, width, self.max_length, device)
        x, packing = self.embed(input_ids, token_type_ids, batch, sizes), batch.packing
        x = ek.dropout(x, sizes.embedding_dropout)
        first, last, states = min(sizes.layers), max(sizes.layers), []
        for number, own in sizes.layers.items():
            if trace is not None and number != first:
                trace.states[number] = State(x, packing.starts, width)
            states += [x] * with_states
            only = batch.selection if number == last and not with_states else None
            x = self.blocks[number](x, packing, sizes, own, only)
        if with_states:
            states.append(x := self.finish(x, width, packing.rows))
            padded = (Rows(x, packing, batch.places).padded(s, attention_mask, 0) for s in states)
            x = batch.selection.take(x) if batch.selection else x
            rows = batch.read_rows(x)._replace(hidden_states=tuple(padded))
        else:
            rows = batch.read_rows(x)
            rows = rows._replace(x=self.finish(x, width, rows.packing.rows))
        if trace is not None:
            trace.states[len(self.blocks)] = State(rows.x, rows.packing.starts, width)
        return rows

    def count_parameters(self, subnet: Subnet, embeddings: bool) -> int:
        """Outside the layers, each family has its tables and one norm."""
        hidden, config = subnet.hidden_size, self.config
        count = sum(block_parameters(hidden, shape) for shape in subnet.layer_shapes()) + 2 * hidden
        table_rows = config.vocab_size + config.max_position_embeddings + self.token_types
        return count + (table_rows * hidden if embeddings else 0)

    def count_macs(self, subnet: Subnet, length: int) -> int:
        hidden = subnet.hidden_size
        blocks = sum(block_macs(hidden, shape, length) for shape in subnet.layer_shapes())
        return blocks + length * hidden

    def resize_config(self, config: Any, subnet: Subnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock one where it is one."""
        config.hidden_size, config.num_hidden_layers = subnet.hidden_size, subnet.num_layers
        setattr(config, self.ffn_key, max(subnet.ffn_sizes))
        uniform = len(set(subnet.num_heads)) == len(set(subnet.ffn_sizes)) == 1
        if uniform and subnet.head_sizes is None:
            vars(config).pop("ehat_shape", None)
            config.num_attention_heads = subnet.num_heads[0]
        else:
            config.ehat_shape = {k: v for k, v in subnet.to_dict().items() if k != "layers"}
            # The stock model refuses this count. Otherwise it might load, with the wrong heads.
            config.num_attention_heads = subnet.hidden_size + 1
