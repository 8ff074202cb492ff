"""What a forward pass needs to know of its subnet, as Python numbers or as device data."""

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


class Sizes(NamedTuple):
    hidden_size: SizeLike
    hidden_dropout: Rate
    head_dropout: Rate
    layers: dict[int, LayerSizes]  # by the supernet's layer number


class DropoutRates(NamedTuple):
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
    return Sizes(subnet.hidden_size, rates.hidden * share, rates.head * share, layers)
