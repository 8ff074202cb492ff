"""What a forward pass needs to know of its subnet, as Python numbers or as device data.

Sizes nest in named tuples and dicts. Each int in them may become a `Size`, and each float a tensor.
"""

from typing import NamedTuple

from torch import Tensor

from ehat_kernels import Size

from ...spaces import Subnet

SizeLike = int | Size
Rate = float | Tensor


class HostSize(int):
    """A size that is never device data. In a graph it is 0, unless the space has no other."""


class GraphSize(int):
    """A size that decides the shapes of tensors, so that each value has a graph of its own."""


class LayerSizes(NamedTuple):
    num_heads: SizeLike
    attention_width: SizeLike
    ffn_size: SizeLike
    attention_dropout: Rate
    ffn_dropout: Rate
    output_dropout: Rate  # of the attention's output
    activation_dropout: Rate = 0.0
    cross_heads: SizeLike = 0
    cross_width: SizeLike = 0
    attended_layers: SizeLike = 0
    # Where the supernet's heads come in groups:
    key_heads: SizeLike = 0
    key_width: SizeLike = 0
    group_size: SizeLike = 0
    head_size: int = 0  # a `HostSize`, with which attention takes a faster kernel


class Sizes(NamedTuple):
    """The sizes and dropout rates of one stack of layers."""

    hidden_size: SizeLike
    embedding_dropout: Rate
    head_dropout: Rate
    layers: dict[int, LayerSizes]  # by the supernet's layer number
    embedding_scale: Rate = 0.0
    resolution: int = 0  # a `GraphSize`, to which images are scaled


class TwoStackSizes(NamedTuple):
    encoder: Sizes
    decoder: Sizes


ModelSizes = Sizes | TwoStackSizes


class DropoutRates(NamedTuple):
    embedding: float = 0.0
    attention: float = 0.0
    output: float = 0.0
    ffn: float = 0.0
    head: float = 0.0
    activation: float = 0.0


class ModelCounts(NamedTuple):
    parameters: int  # beside the embeddings' tables
    tables: int
    macs: int  # multiply-adds, beside the head's
    head_macs: int = 0

    @property
    def all_parameters(self) -> int:
        return self.parameters + self.tables


def sizes_of(subnet: Subnet, supernet: Subnet, rates: DropoutRates) -> Sizes:
    """The subnet's sizes. Each dropout rate shrinks with the size that it acts on."""
    share, layers = subnet.hidden_size / supernet.hidden_size, {}
    rows = zip(subnet.layer_shapes(), subnet.layer_head_sizes(), subnet.group_sizes(), strict=True)
    for (layer, heads, width, ffn_size), head_size, group in rows:
        most_heads, most_neurons = supernet.num_heads[layer] or 1, supernet.ffn_sizes[layer] or 1
        layers[layer] = LayerSizes(
            num_heads=heads,
            attention_width=width,
            ffn_size=ffn_size,
            attention_dropout=rates.attention * heads / most_heads,
            ffn_dropout=rates.ffn * ffn_size / most_neurons,
            output_dropout=rates.output * share,
            activation_dropout=rates.activation * ffn_size / most_neurons,
            key_heads=heads // group if supernet.key_heads else 0,
            key_width=width // group if supernet.key_heads else 0,
            group_size=group if supernet.key_heads else 0,
            head_size=HostSize(head_size),
        )
    return Sizes(subnet.hidden_size, rates.embedding * share, rates.head * share, layers)
