"""The transformer layer of every family. Training, scoring and decoding all run it."""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..types import Config
from .groups import regrouped
from .kv_cache import Keys, KVCache
from .packing import Memory, Tokens
from .parts import Dims, LayerTable, Weights, find
from .sizes import LayerSizes, SizeLike
from .sublayers import Attention, FeedForward, Style, bind


class Layer(GradientCheckpointingLayer):
    def __init__(
        self, config: Config, table: LayerTable, style: Style, dims: Dims, units: list[int]
    ) -> None:
        """`units` counts each sublayer's heads or neurons."""
        super().__init__()
        self.table, self.style, self.units = table, style, units
        self.group_size, self._head_size = dims.group, dims.head
        table.build(self, config, dims, style)

    def weights(self, heads: SizeLike = 0, group_size: SizeLike = 0) -> list[Weights]:
        """With a `group_size`, as a subnet of such groups reads them."""
        weights = self.table.read(self, self.units[0])
        if group_size:
            weights[0] = regrouped(weights[0], heads, group_size, self.group_size, self._head_size)
        return weights

    def sublayers(
        self, size: LayerSizes, tokens: Tokens, weights: list[Weights] | None = None
    ) -> tuple[Attention, Attention | None, FeedForward]:
        weights = weights or self.weights(size.num_heads, size.group_size)
        return bind(weights, self.style, size, tokens)

    @torch.no_grad()
    def copy_from(self, wider: "Layer") -> None:
        """Takes the leading block of each of its parts."""
        sources = wider.weights(self.units[0], self.group_size)
        for own, source in zip(weights := self.weights(), sources, strict=True):
            for target, whole in zip(own.tensors(), source.tensors(), strict=True):
                target.copy_(whole[tuple(map(slice, target.shape))])
        self.table.write(self, weights, self.units[0])
        theirs = dict(wider.named_parameters())
        for name, parameter in self.named_parameters():  # HAT stacks only parts of equal widths
            sibling = next(find(wider, name.rpartition(".")[0]).parameters())
            parameter.requires_grad_(theirs.get(name, sibling).requires_grad)

    def forward(
        self,
        x: Tensor,
        size: LayerSizes,
        tokens: Tokens,
        source: Memory | Keys | None = None,
        cache: KVCache | None = None,
        weights: list[Weights] | None = None,
    ) -> Tensor:
        """Decoding reads the `weights` once for all its steps, and passes them in."""
        attention, cross, ffn = self.sublayers(size, tokens, weights)

        if cache is None and attention.is_one_op:
            x = attention.add_output(x)  # the steps below
        else:
            q, keys = attention.project(attention.norm_before(x))
            keys = keys if cache is None else cache.append(keys)
            change = attention.out(attention.attend(q, keys))
            x = attention.add(tokens.keep_read(x), change)  # fewer rows only in the last layer

        if cross is not None and source is not None:
            q = cross.query(cross.norm_before(x))
            x = cross.add(x, cross.out(cross.attend(q, cross.keys(source))))

        return ffn.add_output(x)
