"""What a forward pass needs to know of its subnet, as Python numbers or as device data.

Sizes nest in named tuples and dicts. Each int in them may become a `Size`, and each float a tensor.
"""

from typing import NamedTuple

from torch import Tensor

from ehat_kernels import Size

from ..spaces import Subnet

SizeLike = int | Size
Rate = float | Tensor


class LayerSizes(NamedTuple):
    num_heads: SizeLike
    attention_width: SizeLike
    ffn_size: SizeLike
    attention_dropout: Rate
    ffn_dropout: Rate
    activation_dropout: Rate = 0.0
    cross_heads: SizeLike | None = None
    attended_layers: SizeLike | None = None


class Sizes(NamedTuple):
    """Of one stack of layers."""

    hidden_size: SizeLike
    embedding_dropout: Rate
    hidden_dropout: Rate
    head_dropout: Rate
    layers: dict[int, LayerSizes]  # by the supernet's layer number
    embedding_scale: Rate | None = None


class TranslationSizes(NamedTuple):
    encoder: Sizes
    decoder: Sizes


class DropoutRates(NamedTuple):
    embedding: float = 0.0
    hidden: float = 0.0
    attention: float = 0.0
    head: float = 0.0


def sizes_of(subnet: Subnet, supernet: Subnet, rates: DropoutRates) -> Sizes:
    """Each dropout rate shrinks with the size that it acts on."""
    layers = {
        layer: LayerSizes(
            heads,
            width,
            ffn_size,
            rates.attention * heads / supernet.num_heads[layer],
            rates.hidden * ffn_size / supernet.ffn_sizes[layer],
        )
        for layer, heads, width, ffn_size in subnet.layer_shapes()
    }
    share = subnet.hidden_size / supernet.hidden_size
    scaled = rates.embedding * share, rates.hidden * share, rates.head * share
    return Sizes(subnet.hidden_size, *scaled, layers)
