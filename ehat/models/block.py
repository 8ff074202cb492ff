"""The transformer block: two calls into the kernels. A family says where its parameters live."""

from typing import NamedTuple

from torch import Tensor, nn

import ehat_kernels as ek

from ..spaces.subnet import LayerShape
from .packing import Packing, Selection
from .sizes import LayerSizes, Sizes


class Sublayer(NamedTuple):
    linears: list[nn.Linear]
    norm: nn.LayerNorm

    def arguments(self) -> tuple[list[Tensor], list[Tensor]]:
        return [m.weight for m in self.linears], [m.bias for m in self.linears]

    def add_norm(self, dropout: float | Tensor) -> ek.AddNorm:
        return ek.AddNorm(self.norm.weight, self.norm.bias, self.norm.eps, dropout)


class Block(nn.Module):
    """A post-norm encoder layer on packed rows."""

    activation: str

    def sublayers(self) -> tuple[Sublayer, Sublayer]:
        """The attention's query, key, value and output, and the FFN's two linears."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, packing: Packing, sizes: Sizes, own: LayerSizes, only: Selection | None
    ) -> Tensor:
        """Computes `only` some rows, or all."""
        attention, ffn = self.sublayers()
        queries, query_packing = (x, packing) if only is None else (only.take(x), only.packing)
        x = ek.sliced_multi_head_attention(
            queries,
            *attention.arguments(),
            own.num_heads,
            attention_width=own.attention_width,
            width=sizes.hidden_size,
            rows=query_packing.rows,
            offsets=query_packing.offsets,
            memory=None if only is None else x,
            memory_width=sizes.hidden_size,
            memory_rows=packing.rows,
            key_offsets=None if only is None else packing.offsets,
            key_mask=packing.key_mask,
            dropout=own.attention_dropout,
            add_norm=attention.add_norm(sizes.hidden_dropout),
        )
        return ek.sliced_feed_forward(
            x,
            *ffn.arguments(),
            own.ffn_size,
            activation=self.activation,
            width=sizes.hidden_size,
            rows=query_packing.rows,
            add_norm=ffn.add_norm(own.ffn_dropout),
        )


def block_parameters(hidden: int, shape: LayerShape) -> int:
    _, _, width, ffn = shape
    return 4 * width * hidden + 3 * width + 2 * hidden * ffn + ffn + 6 * hidden


def block_macs(hidden: int, shape: LayerShape, length: int) -> int:
    """Multiply-adds as HAT counts them: the matmuls, the two norms and the queries' scaling."""
    _, _, width, ffn = shape
    matmuls = length * (4 * width * hidden + 2 * hidden * ffn) + 2 * length**2 * width
    return matmuls + length * (2 * hidden + width)
