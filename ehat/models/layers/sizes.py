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
    """In a graph it stays a number if the space has no other, and otherwise becomes 0."""


class LayerSizes(NamedTuple):
    num_heads: SizeLike
    attention_width: SizeLike
    ffn_size: SizeLike
    attention_dropout: Rate
    ffn_dropout: Rate
    output_dropout: Rate  # of the attention's output
    activation_dropout: Rate = 0.0
    cross_heads: SizeLike = 0
    attended_layers: SizeLike = 0
    # Where the supernet's heads come in groups:
    key_heads: SizeLike = 0
    key_width: SizeLike = 0
    group_size: SizeLike = 0
    head_size: int = 0  # a `HostSize`, with which attention takes a faster kernel


class Sizes(NamedTuple):
    """Of one stack of layers."""

    hidden_size: SizeLike
    embedding_dropout: Rate
    head_dropout: Rate
    layers: dict[int, LayerSizes]  # by the supernet's layer number
    embedding_scale: Rate = 0.0  # only HAT scales


class TranslationSizes(NamedTuple):
    encoder: Sizes
    decoder: Sizes


ModelSizes = Sizes | TranslationSizes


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
    """Each dropout rate shrinks with the size that it acts on."""
    share = subnet.hidden_size / supernet.hidden_size
    layers = {
        layer: LayerSizes(
            heads,
            width,
            ffn_size,
            rates.attention * heads / (supernet.num_heads[layer] or 1),
            rates.ffn * ffn_size / (supernet.ffn_sizes[layer] or 1),
            rates.output * share,
            rates.activation * ffn_size / (supernet.ffn_sizes[layer] or 1),
            head_size=HostSize(head_size),
        )
        for (layer, heads, width, ffn_size), head_size in zip(
            subnet.layer_shapes(), subnet.layer_head_sizes(), strict=True
        )
    }
    if supernet.key_heads:
        for shape, size in zip(subnet.layer_shapes(), subnet.group_sizes(), strict=True):
            keys = {
                "key_heads": shape.num_heads // size,
                "key_width": shape.attention_width // size,
            }
            layers[shape.layer] = layers[shape.layer]._replace(**keys, group_size=size)
    return Sizes(subnet.hidden_size, rates.embedding * share, rates.head * share, layers)
