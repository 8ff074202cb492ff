"""The table that describes a family of models with one stack. `families/` holds one for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..spaces import Subnet
from ..types import Config
from .parts import LayerTable
from .sizes import DropoutRates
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
    # Paths below the prefix, in the order of the parameters. The roles are words, positions and
    # layers, and where the family has them types, embedding_norm and final_norm.
    body: Mapping[str, str]
    layer: LayerTable
    # Paths in the whole model.
    classifier: Classifier
    word_head: WordHead | None = None

    is_causal: bool = False
    pre_norm: bool = False
    has_padding_word: bool = True  # which gets no gradient
    # A token's column in the batch, its count of non-padding ids, or that of real tokens before it.
    positions: Literal["column", "after_padding", "real_tokens"] = "column"
    mask: Callable[[Config, int], Mask] = lambda config, layer: Mask()
    # Rewrites a config's lists that have an entry for each layer.
    keep_layers: Callable[[Config, Sequence[int]], None] = lambda config, layers: None

    # The config's keys. Of a rate's several, the first that is not None counts.
    ffn_size: str = "intermediate_size"
    activation: str = "hidden_act"
    norm_eps: str | float = "layer_norm_eps"
    dropout: Mapping[str, str | tuple[str, ...]]  # by the fields of `DropoutRates`, or by a head
    supported: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def shape(self, config: Config) -> Subnet:
        if hasattr(config, "ehat_shape"):
            return Subnet(**config.ehat_shape)
        depth, hidden = config.num_hidden_layers, config.hidden_size
        ffn_size = getattr(config, self.ffn_size) or 4 * hidden
        return Subnet(hidden, [config.num_attention_heads] * depth, [ffn_size] * depth)

    def style(self, config: Config, layer: int = 0) -> Style:
        eps = getattr(config, self.norm_eps) if isinstance(self.norm_eps, str) else self.norm_eps
        activation = ACTIVATIONS[getattr(config, self.activation)]
        return Style(activation, eps, self.pre_norm, self.mask(config, layer))

    def dropout_rates(self, config: Config, head: str) -> DropoutRates:
        rates = []
        for role in *DropoutRates._fields[:-1], head:
            keys = self.dropout.get(role, ())
            found = (getattr(config, key) for key in ([keys] if isinstance(keys, str) else keys))
            rates.append(next((rate for rate in found if rate is not None), 0.0))
        return DropoutRates(*rates)

    def resize(self, config: Config, subnet: Subnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock one where it is one."""
        self.keep_layers(config, [shape.layer for shape in subnet.layer_shapes()])
        config.hidden_size, config.num_hidden_layers = subnet.hidden_size, subnet.num_layers
        setattr(config, self.ffn_size, max(subnet.ffn_sizes))
        uniform = len(set(subnet.num_heads)) == len(set(subnet.ffn_sizes)) == 1
        if uniform and subnet.head_sizes is None:
            config.__dict__.pop("ehat_shape", None)
            config.num_attention_heads = subnet.num_heads[0]
        else:
            config.ehat_shape = {k: v for k, v in subnet.to_dict().items() if k != "layers"}
            # The stock model refuses this count. Otherwise it might load, with the wrong heads.
            config.num_attention_heads = subnet.hidden_size + 1
