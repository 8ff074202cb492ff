"""BERT's body, under the parameter names of Hugging Face's checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ..errors import InputError
from ..spaces import Subnet
from ..spaces.subnet import LayerShape
from .block import Block, Sublayer, block_macs, block_parameters
from .packing import PackedBatch, Read, Rows
from .sizes import DropoutRates, Sizes
from .trace import Trace

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def group(**modules: nn.Module) -> Any:
    """A level of the checkpoint's names that has no behaviour of its own."""
    return nn.ModuleDict(modules)


class BertLayer(Block):
    def __init__(self, config: Any, shape: LayerShape) -> None:
        super().__init__()
        hidden, width = config.hidden_size, shape.attention_width

        def output(in_features: int) -> nn.Module:
            norm = nn.LayerNorm(hidden, config.layer_norm_eps)
            return group(dense=nn.Linear(in_features, hidden), LayerNorm=norm)

        projections = {name: nn.Linear(hidden, width) for name in ("query", "key", "value")}
        self.attention = nn.ModuleDict({"self": group(**projections), "output": output(width)})
        self.intermediate = group(dense=nn.Linear(hidden, shape.ffn_size))
        self.output: Any = output(shape.ffn_size)
        self.activation = ACTIVATIONS[config.hidden_act]

    def sublayers(self) -> tuple[Sublayer, Sublayer]:
        attention: Any = self.attention
        mixed, output = attention["output"], self.output
        return (
            Sublayer([*attention["self"].values(), mixed["dense"]], mixed["LayerNorm"]),
            Sublayer([self.intermediate["dense"], output["dense"]], output["LayerNorm"]),
        )


class BertEmbeddings(nn.Module):
    def __init__(self, config: Any, padding_position: int | None) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.word_embeddings = ek.SlicedEmbedding(config.vocab_size, hidden, config.pad_token_id)
        self.position_embeddings = ek.SlicedEmbedding(
            config.max_position_embeddings, hidden, padding_position
        )
        self.token_type_embeddings = ek.SlicedEmbedding(config.type_vocab_size, hidden)
        self.LayerNorm = ek.SlicedLayerNorm(hidden, config.layer_norm_eps)

    def forward(
        self, ids: Tensor, positions: Tensor, types: Tensor, rows: int | ek.Size, sizes: Sizes
    ) -> Tensor:
        width = sizes.hidden_size
        x = self.word_embeddings(ids, width, rows=rows)
        x = x + self.token_type_embeddings(types, width, rows=rows)
        places = self.position_embeddings(positions, width, rows=rows)
        x = self.LayerNorm(x, residual=places, width=width, rows=rows)
        return ek.dropout(x, sizes.hidden_dropout)


class WordHead(nn.Module):
    """What precedes the tied output layer, and that layer's bias."""

    def __init__(self, config: Any, **parts: nn.Module) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        for name, part in parts.items():
            self.add_module(name, part)


class BertBody(nn.Module):
    """It also says how its family names and computes the parts of each task's head."""

    prefix = "bert"
    layer_names = "encoder.layer"

    def __init__(self, config: Any) -> None:
        super().__init__()
        _check_supported(config)
        self.config = config
        self.full_subnet = _shape_of(config)
        self.embeddings = BertEmbeddings(config, self.padding_position)
        layers = [BertLayer(config, shape) for shape in self.full_subnet.layer_shapes()]
        self.encoder = group(layer=nn.ModuleList(layers))

    @property
    def padding_position(self) -> int | None:
        return None

    @property
    def max_length(self) -> int:
        return self.embeddings.position_embeddings.num_embeddings

    @property
    def blocks(self) -> Sequence[Block]:
        return self.encoder["layer"]

    def positions(self, input_ids: Tensor, places: Tensor) -> Tensor:
        return places % input_ids.size(1)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor,
        sizes: Sizes,
        read: Read,
        trace: Trace | None,
    ) -> Rows:
        """The last layer computes only the rows that are `read`."""
        length = input_ids.size(1)
        if not 1 <= length <= self.max_length:
            raise InputError(f"the input is {length} tokens long, but 1 to {self.max_length} fit")
        on_device = isinstance(sizes.hidden_size, ek.Size) or not input_ids.is_cpu
        batch = PackedBatch(attention_mask, read, on_device)
        places, packing = batch.places, batch.packing
        ids, types = input_ids.take(places), token_type_ids.take(places)
        x = self.embeddings(ids, self.positions(input_ids, places), types, packing.rows, sizes)
        first, last = min(sizes.layers), max(sizes.layers)
        for number, own in sizes.layers.items():
            if trace is not None and number != first:
                trace.states[number] = x, packing.offsets
            only = batch.selection if number == last else None
            x = self.blocks[number](x, packing, sizes, own, only)
        rows = batch.read_rows(x)
        if trace is not None:
            trace.states[len(self.blocks)] = x, rows.packing.offsets
        return rows

    def add_classifier(self, model: Any) -> None:
        hidden = self.config.hidden_size
        self.pooler = group(dense=ek.SlicedLinear(hidden, hidden))
        model.classifier = ek.SlicedLinear(hidden, self.config.num_labels)

    def pool(self, model: Any, x: Tensor, sizes: Sizes) -> tuple[Tensor, ek.SlicedLinear]:
        """The features of each sequence, from its first row, and the layer that classifies them."""
        width = sizes.hidden_size
        return torch.tanh(self.pooler["dense"](x, width, in_features=width)), model.classifier

    def add_word_head(self, model: Any, dense: nn.Module, norm: nn.Module) -> None:
        head = WordHead(self.config, transform=group(dense=dense, LayerNorm=norm))
        model.cls = group(predictions=head)

    def word_head(self, model: Any) -> tuple[WordHead, Any, Any, str]:
        """The head, its linear and its norm, and the activation between them."""
        head = model.cls["predictions"]
        parts = head.transform
        return head, parts["dense"], parts["LayerNorm"], ACTIVATIONS[self.config.hidden_act]

    def dropout_rates(self) -> DropoutRates:
        config = self.config
        hidden, head = config.hidden_dropout_prob, config.classifier_dropout
        attention = config.attention_probs_dropout_prob
        return DropoutRates(hidden, attention, hidden if head is None else head)

    def count_parameters(self, subnet: Subnet, embeddings: bool) -> int:
        hidden, config = subnet.hidden_size, self.config
        count = sum(block_parameters(hidden, shape) for shape in subnet.layer_shapes())
        count += 2 * hidden  # the embeddings' norm
        table_rows = config.vocab_size + config.max_position_embeddings + config.type_vocab_size
        return count + (table_rows * hidden if embeddings else 0)

    def count_macs(self, subnet: Subnet, length: int) -> int:
        hidden = subnet.hidden_size
        blocks = sum(block_macs(hidden, shape, length) for shape in subnet.layer_shapes())
        return blocks + length * hidden

    @staticmethod
    def resize_config(config: Any, subnet: Subnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock BERT where it is one."""
        config.hidden_size, config.num_hidden_layers = subnet.hidden_size, subnet.num_layers
        config.intermediate_size = max(subnet.ffn_sizes)
        uniform = len(set(subnet.num_heads)) == len(set(subnet.ffn_sizes)) == 1
        if uniform and subnet.head_sizes is None:
            vars(config).pop("ehat_shape", None)
            config.num_attention_heads = subnet.num_heads[0]
        else:
            config.ehat_shape = {k: v for k, v in subnet.to_dict().items() if k != "layers"}
            # Stock BERT refuses this count. Otherwise it might load, with the wrong heads.
            config.num_attention_heads = subnet.hidden_size + 1


def _shape_of(config: Any) -> Subnet:
    if hasattr(config, "ehat_shape"):
        return Subnet(**config.ehat_shape)
    depth = config.num_hidden_layers
    heads, ffn_sizes = [config.num_attention_heads] * depth, [config.intermediate_size] * depth
    return Subnet(config.hidden_size, heads, ffn_sizes)


def _check_supported(config: Any) -> None:
    supported: dict[str, list[Any]] = {
        "hidden_act": list(ACTIVATIONS),
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
    }
    for key, values in supported.items():
        if getattr(config, key, values[0]) not in values:
            raise InputError(f"the model's {key} is {getattr(config, key)!r}, not one of {values}")
