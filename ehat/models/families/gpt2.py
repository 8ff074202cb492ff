"""The bodies of GPT-2 and GPT-Neo, under the parameter names of Hugging Face's checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...spaces import Subnet
from ...spaces.subnet import LayerShape
from ..configs import check_supported
from ..layer import ACTIVATIONS, Block
from ..packing import PackedBatch
from ..parts import Projection, Sublayer, group
from ..sizes import DropoutRates, SizeLike, Sizes
from ..transformer import Body


class TransposedLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.bias, self.deviation = nn.Parameter(torch.empty(out_features)), deviation

    def initialise(self) -> None:
        initialization.normal_(self.weight, std=self.deviation)
        initialization.zeros_(self.bias)

    def projection(self, parts: int = 1) -> Projection:
        return Projection(self.weight, self.bias, parts, transposed=True)


class GptLayer(Block):
    pre_norm = causal = True

    def __init__(self, config: Any, shape: LayerShape) -> None:
        super().__init__()
        self.shape, self.activation = shape, ACTIVATIONS[config.activation_function]
        self.ln_1 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.ln_2 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)

    def projections(self) -> tuple[list[Projection], list[Projection]]:
        raise NotImplementedError

    def sublayers(self) -> Sequence[Sublayer]:
        (attention, ffn), shape = self.projections(), self.shape
        return Sublayer(attention, self.ln_1, shape.num_heads), Sublayer(
            ffn, self.ln_2, shape.ffn_size
        )


class Gpt2Layer(GptLayer):
    def __init__(self, config: Any, shape: LayerShape) -> None:
        super().__init__(config, shape)
        hidden, (_, _, width, ffn_size) = config.hidden_size, shape
        usual = config.initializer_range
        damped = usual / math.sqrt(2 * config.num_hidden_layers)  # what adds to the residual
        self.attn = group(
            c_attn=TransposedLinear(hidden, 3 * width, usual),
            c_proj=TransposedLinear(width, hidden, damped),
        )
        self.mlp = group(
            c_fc=TransposedLinear(hidden, ffn_size, usual),
            c_proj=TransposedLinear(ffn_size, hidden, damped),
        )
        self.scale = None if config.scale_attn_weights else 1.0

    def projections(self) -> tuple[list[Projection], list[Projection]]:
        attention = [self.attn["c_attn"].projection(3), self.attn["c_proj"].projection()]
        return attention, [linear.projection() for linear in self.mlp.values()]


class NeoLayer(GptLayer):
    scale = 1.0

    def __init__(self, config: Any, shape: LayerShape) -> None:
        super().__init__(config, shape)
        hidden, (number, _, width, ffn_size) = config.hidden_size, shape
        inputs = {f"{name}_proj": nn.Linear(hidden, width, bias=False) for name in "qkv"}
        self.attn = group(attention=group(**inputs, out_proj=nn.Linear(width, hidden)))
        self.mlp = group(c_fc=nn.Linear(hidden, ffn_size), c_proj=nn.Linear(ffn_size, hidden))
        self.window = config.window_size if config.attention_layers[number] == "local" else None

    def projections(self) -> tuple[list[Projection], list[Projection]]:
        attention, ffn = self.attn["attention"].values(), self.mlp.values()
        return [*map(Projection.of, attention)], [*map(Projection.of, ffn)]


class Gpt2Body(Body):
    """Positions count real tokens, so that padding may be on either side."""

    prefix, ffn_key, pooled_token = "transformer", "n_inner", "last"
    layer_class: type[GptLayer] = Gpt2Layer

    def __init__(self, config: Any) -> None:
        check_supported(
            config,
            activation_function=list(ACTIVATIONS),
            scale_attn_by_inverse_layer_idx=[False],
        )
        super().__init__(config)
        self.wte = ek.SlicedEmbedding(config.vocab_size, config.hidden_size)
        self.wpe = ek.SlicedEmbedding(config.max_position_embeddings, config.hidden_size)
        shapes = self.full_subnet.layer_shapes()
        self.h: Any = nn.ModuleList(self.layer_class(config, shape) for shape in shapes)
        self.ln_f = ek.SlicedLayerNorm(config.hidden_size, config.layer_norm_epsilon)

    @property
    def blocks(self) -> Sequence[Block]:
        return self.h

    @property
    def word_table(self) -> ek.SlicedEmbedding:
        return self.wte

    def embed(
        self, input_ids: Tensor, token_type_ids: Tensor | None, batch: PackedBatch, sizes: Sizes
    ) -> Tensor:
        block = {"width": sizes.hidden_size, "rows": batch.packing.rows}
        x = self.wte(batch.take(input_ids), **block) + self.wpe(batch.positions(), **block)
        if token_type_ids is not None:  # GPT has no table of its own for them
            x = x + self.wte(batch.take(token_type_ids), **block)
        return x

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike) -> Tensor:
        return self.ln_f(x, width=width, rows=rows)

    def dropout_rates(self) -> DropoutRates:
        return DropoutRates(self.config.embd_pdrop, self.config.resid_pdrop, self.config.attn_pdrop)

    def add_classifier(self, model: Any) -> None:
        model.score = ek.SlicedLinear(self.config.hidden_size, self.config.num_labels, bias=False)

    def class_layer(self, model: Any) -> ek.SlicedLinear:
        return model.score

    def classifier_costs(self, hidden: int) -> tuple[int, int]:
        return (weights := hidden * self.config.num_labels), weights


class NeoBody(Gpt2Body):
    ffn_key, layer_class = "intermediate_size", NeoLayer

    def dropout_rates(self) -> DropoutRates:
        config = self.config
        return DropoutRates(config.embed_dropout, config.resid_dropout, config.attention_dropout)

    def count_parameters(self, subnet: Subnet, embeddings: bool) -> int:
        absent_biases = sum(3 * shape.attention_width for shape in subnet.layer_shapes())
        return super().count_parameters(subnet, embeddings) - absent_biases

    def resize_config(self, config: Any, subnet: Subnet) -> None:
        kinds = [config.attention_layers[shape.layer] for shape in subnet.layer_shapes()]
        config.attention_layers, config.attention_types = kinds, [[kinds, 1]]
        super().resize_config(config, subnet)
