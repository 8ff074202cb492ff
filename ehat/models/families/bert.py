"""BERT's body, under the parameter names of Hugging Face's checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...spaces.subnet import LayerShape
from ..configs import check_supported
from ..layer import ACTIVATIONS, Block
from ..packing import PackedBatch, placed
from ..parts import Projection, Sublayer, group
from ..sizes import DropoutRates, Sizes
from ..transformer import Body


class BertLayer(Block):
    def __init__(self, config: Any, shape: LayerShape) -> None:
        super().__init__()
        hidden, width = config.hidden_size, shape.attention_width

        def output(in_features: int) -> nn.Module:
            norm = nn.LayerNorm(hidden, config.layer_norm_eps)
            return group(dense=nn.Linear(in_features, hidden), LayerNorm=norm)

        projections = {name: nn.Linear(hidden, width) for name in ("query", "key", "value")}
        self.attention = group(**{"self": group(**projections), "output": output(width)})
        self.intermediate = group(dense=nn.Linear(hidden, shape.ffn_size))
        self.output: Any = output(shape.ffn_size)
        self.shape, self.activation = shape, ACTIVATIONS[config.hidden_act]

    def sublayers(self) -> Sequence[Sublayer]:
        mixed, output = self.attention["output"], self.output
        attention = *self.attention["self"].values(), mixed["dense"]
        ffn = self.intermediate["dense"], output["dense"]
        return (
            Sublayer([*map(Projection.of, attention)], mixed["LayerNorm"], self.shape.num_heads),
            Sublayer([*map(Projection.of, ffn)], output["LayerNorm"], self.shape.ffn_size),
        )


class WordHead(nn.Module):
    """What precedes the tied output layer, and that layer's bias."""

    def __init__(self, config: Any, **parts: nn.Module) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        for name, part in parts.items():
            self.add_module(name, part)

    def initialise(self) -> None:
        initialization.zeros_(self.bias)


class BertBody(Body):
    prefix = "bert"

    def __init__(self, config: Any) -> None:
        check_supported(
            config,
            hidden_act=list(ACTIVATIONS),
            position_embedding_type=["absolute"],
            is_decoder=[False],
        )
        super().__init__(config)
        hidden, self.token_types = config.hidden_size, config.type_vocab_size
        positions = config.max_position_embeddings
        self.embeddings = group(
            word_embeddings=ek.SlicedEmbedding(config.vocab_size, hidden, config.pad_token_id),
            position_embeddings=ek.SlicedEmbedding(positions, hidden, self.padding_position),
            token_type_embeddings=ek.SlicedEmbedding(self.token_types, hidden),
            LayerNorm=ek.SlicedLayerNorm(hidden, config.layer_norm_eps),
        )
        layers = [BertLayer(config, shape) for shape in self.full_subnet.layer_shapes()]
        self.encoder = group(layer=nn.ModuleList(layers))

    @property
    def padding_position(self) -> int | None:
        return None

    @property
    def blocks(self) -> Sequence[Block]:
        return self.encoder["layer"]

    @property
    def word_table(self) -> ek.SlicedEmbedding:
        return self.embeddings["word_embeddings"]

    def positions(self, input_ids: Tensor, batch: PackedBatch) -> Tensor:
        return placed(batch.places % input_ids.size(1), self.word_table.weight.device)

    def embed(
        self, input_ids: Tensor, token_type_ids: Tensor | None, batch: PackedBatch, sizes: Sizes
    ) -> Tensor:
        words, positions, types, norm = self.embeddings.values()
        block = {"width": sizes.hidden_size, "rows": batch.packing.rows}
        ids = batch.take(input_ids)
        kinds = torch.zeros_like(ids) if token_type_ids is None else batch.take(token_type_ids)
        x = words(ids, **block) + types(kinds, **block)
        return norm(x, residual=positions(self.positions(input_ids, batch), **block), **block)

    def dropout_rates(self) -> DropoutRates:
        config = self.config
        hidden, head = config.hidden_dropout_prob, config.classifier_dropout
        attention = config.attention_probs_dropout_prob
        return DropoutRates(hidden, hidden, attention, hidden if head is None else head)

    def add_classifier(self, model: Any) -> None:
        hidden = self.config.hidden_size
        self.pooler = group(dense=ek.SlicedLinear(hidden, hidden))
        model.classifier = ek.SlicedLinear(hidden, self.config.num_labels)

    def pool(self, model: Any, x: Tensor, sizes: Sizes) -> Tensor:
        width = sizes.hidden_size
        return torch.tanh(self.pooler["dense"](x, width, in_features=width))

    def class_layer(self, model: Any) -> ek.SlicedLinear:
        return model.classifier

    def classifier_costs(self, hidden: int) -> tuple[int, int]:
        outputs = hidden + self.config.num_labels
        return (hidden + 1) * outputs, hidden * outputs

    def add_word_head(self, model: Any, dense: nn.Module, norm: nn.Module) -> None:
        head = WordHead(self.config, transform=group(dense=dense, LayerNorm=norm))
        model.cls = group(predictions=head)

    def word_head(self, model: Any) -> tuple[WordHead, Any, Any, str]:
        """The head, its linear and its norm, and the activation between them."""
        head = model.cls["predictions"]
        parts = head.transform
        return head, parts["dense"], parts["LayerNorm"], ACTIVATIONS[self.config.hidden_act]
