"""The transformer block of all families. Each says where its parameters live."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

import ehat_kernels as ek

from ..spaces.subnet import LayerShape
from .packing import Packing, Selection
from .parts import Sublayer
from .sizes import LayerSizes, Rate, SizeLike, Sizes

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Memory(NamedTuple):
    """Packed rows that other rows attend to."""

    x: Tensor
    packing: Packing
    width: SizeLike


class Block(GradientCheckpointingLayer):
    """Self-attention, in a translation's decoder also cross-attention, and an FFN."""

    activation: str
    pre_norm = False
    causal = False
    window: int | None = None
    scale: float | None = None

    def sublayers(self) -> Sequence[Sublayer]:
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        sizes: Sizes,
        own: LayerSizes,
        only: Selection | None = None,
        source: Memory | None = None,
    ) -> Tensor:
        """Computes `only` some of the packed rows, or all."""
        attention, *cross, ffn = self.sublayers()
        width, keys = sizes.hidden_size, None
        if only is not None:
            seen = attention.normalise(x, width=width, rows=packing.rows) if self.pre_norm else x
            keys, x, packing = Memory(seen, packing, width), only.take(x), only.packing
        block = {"width": width, "rows": packing.rows}

        def attend(
            x: Tensor, sublayer: Sublayer, heads: Any, keys: Memory | None, **more: Any
        ) -> Tensor:
            if keys is not None:
                more |= {"memory": keys.x, "memory_width": keys.width}
                more |= {"memory_rows": keys.packing.rows, "key_offsets": keys.packing.offsets}
            op = partial(
                ek.sliced_multi_head_attention,
                num_heads=heads,
                attention_width=own.attention_width,
                offsets=packing.offsets,
                key_mask=(keys.packing if keys else packing).key_mask,
                dropout=own.attention_dropout,
                **more,
            )
            return self._residual(op, x, sublayer, sizes.hidden_dropout, block)

        x = attend(x, attention, own.num_heads, keys, **self.attention_options())
        for sublayer in cross:
            x = attend(x, sublayer, own.cross_heads, source)
        return self.feed_forward(x, ffn, own, block)

    def attention_options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window, "scale": self.scale}

    def feed_forward(
        self, x: Tensor, ffn: Sublayer, own: LayerSizes, block: dict[str, Any]
    ) -> Tensor:
        op: Callable[..., Tensor] = ek.sliced_feed_forward
        if isinstance(own.activation_dropout, Tensor) or own.activation_dropout:
            op = partial(_feed_forward_with_dropout, rate=own.activation_dropout)
        op = partial(op, ffn_size=own.ffn_size, activation=self.activation)
        return self._residual(op, x, ffn, own.ffn_dropout, block)

    def _residual(
        self,
        op: Callable[..., Tensor],
        x: Tensor,
        sublayer: Sublayer,
        rate: Rate,
        block: dict[str, Any],
    ) -> Tensor:
        if not self.pre_norm:
            return op(x, *sublayer.arguments(), add_norm=sublayer.add_norm(rate), **block)
        change = op(sublayer.normalise(x, **block), *sublayer.arguments(), **block)
        return x + ek.dropout(change, rate)


def _feed_forward_with_dropout(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    ffn_size: SizeLike,
    activation: str,
    rate: Rate,
    width: SizeLike,
    rows: SizeLike,
    add_norm: ek.AddNorm | None = None,
) -> Tensor:
    """Op by op, since the fused FFN has no dropout between its two linears."""
    inner = ek.sliced_linear(
        x, weights[0], biases[0], ffn_size, activation=activation, in_features=width, rows=rows
    )
    inner = ek.dropout(inner, rate)
    out = ek.sliced_linear(inner, weights[1], biases[1], width, in_features=ffn_size, rows=rows)
    if add_norm is None:
        return out
    return ek.sliced_layer_norm(
        out, *add_norm[:3], residual=x, dropout=add_norm.dropout, width=width, rows=rows
    )


def block_parameters(hidden: int, shape: LayerShape) -> int:
    _, _, width, ffn = shape
    return 4 * width * hidden + 3 * width + 2 * hidden * ffn + ffn + 6 * hidden


def block_macs(hidden: int, shape: LayerShape, length: int) -> int:
    """Multiply-adds as HAT counts them: the matmuls, the two norms and the queries' scaling."""
    _, _, width, ffn = shape
    matmuls = length * (4 * width * hidden + 2 * hidden * ffn) + 2 * length**2 * width
    return matmuls + length * (2 * hidden + width)
