"""The table that describes a family of models with one stack. `families/` holds one for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..spaces import Subnet
from ..types import Config
from .parts import LayerTable
from .sizes import DropoutRates, SizeLike
from .sublayers import Mask, Style

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Classifier(NamedTuple):
    output: str
    bias: bool = True
    pooler: str | None = None  # a square linear before it
    activation: Callable[[Tensor], Tensor] = torch.tanh
    drops_before_pooler: bool = False


class WordHead(NamedTuple):
    """What a masked LM has between its layers and its word table."""

    bias: str  # the module that holds the output's
    dense: str
    norm: str
    tied: str  # transformers' output layer
    activation: str | None = None  # by default the FFN's


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    prefix: str
    # Paths below the prefix, in the order of the parameters. The roles are words and layers,
    # and where the family has them positions, types, embedding_norm, final_norm and head_bias.
    body: Mapping[str, str]
    layer: LayerTable
    # Paths in the whole model.
    classifier: Classifier
    word_head: WordHead | None = None
    pooler: str | None = None  # the base model's

    is_causal: bool = False
    pre_norm: bool = False
    has_padding_word: bool = True  # which gets no gradient
    # A token's column in the batch, its count of non-padding ids, or that of real tokens before it.
    positions: Literal["column", "after_padding", "real_tokens"] = "column"
    mask: Callable[[Config, int], Mask] = lambda config, layer: Mask()
    # From the table `head_bias` (or any weight), the heads in use, and the most keys there can be.
    relative_bias: Callable[[Tensor, SizeLike, int], Tensor] | None = None
    max_positions: Callable[[Config], int] = lambda config: config.max_position_embeddings
    # Rewrites a config's lists that have an entry for each layer.
    keep_layers: Callable[[Config, Sequence[int]], None] = lambda config, layers: None

    # The config's keys. Of a rate's several, the first that is not None counts.
    ffn_size: str | None = "intermediate_size"  # without one, it is 4 times the hidden size
    activation: str = "hidden_act"  # or the activation itself
    norm_eps: str | float = "layer_norm_eps"
    # By the fields of `DropoutRates`, or by a head. A number is the rate itself.
    dropout: Mapping[str, str | tuple[str | float, ...]]
    supported: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def shape(self, config: Config) -> Subnet:
        if hasattr(config, "ehat_shape"):
            return Subnet(**config.ehat_shape)
        depth, hidden = config.num_hidden_layers, config.hidden_size
        ffn_size = (getattr(config, self.ffn_size) if self.ffn_size else None) or 4 * hidden
        return Subnet(hidden, [config.num_attention_heads] * depth, [ffn_size] * depth)

    def style(self, config: Config, layer: int = 0) -> Style:
        eps = getattr(config, self.norm_eps) if isinstance(self.norm_eps, str) else self.norm_eps
        activation = ACTIVATIONS[getattr(config, self.activation, self.activation)]
        return Style(activation, eps, self.pre_norm, self.mask(config, layer))

    def dropout_rates(self, config: Config, head: str) -> DropoutRates:
        rates = []
        for role in *DropoutRates._fields[:-1], head:
            keys = self.dropout.get(role, ())
            found = (
                getattr(config, key, None) if isinstance(key, str) else key
                for key in ([keys] if isinstance(keys, str) else keys)
            )
            rates.append(next((rate for rate in found if rate is not None), 0.0))
        return DropoutRates(*rates)

    def resize(self, config: Config, subnet: Subnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock one where it is one."""
        self.keep_layers(config, [shape.layer for shape in subnet.layer_shapes()])
        config.hidden_size, config.num_hidden_layers = subnet.hidden_size, subnet.num_layers
        stock_ffn_size = max(subnet.ffn_sizes) if self.ffn_size else 4 * subnet.hidden_size
        if self.ffn_size:
            setattr(config, self.ffn_size, stock_ffn_size)
        uniform = len(set(subnet.num_heads)) == 1 and set(subnet.ffn_sizes) == {stock_ffn_size}
        if uniform and subnet.head_sizes is None:
            config.__dict__.pop("ehat_shape", None)
            config.num_attention_heads = subnet.num_heads[0]
        else:
            config.ehat_shape = {k: v for k, v in subnet.to_dict().items() if k != "layers"}
            # The stock model refuses this count. Otherwise it might load, with the wrong heads.
            config.num_attention_heads = subnet.hidden_size + 1
