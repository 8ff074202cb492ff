"""The transformer layer of every family. Training, scoring and decoding all run it."""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..types import Config
from .kv_cache import Keys, KVCache
from .packing import Memory, Tokens
from .parts import Dims, LayerTable, Weights, find
from .sizes import LayerSizes
from .sublayers import Style, bind


class Layer(GradientCheckpointingLayer):
    def __init__(
        self, config: Config, table: LayerTable, style: Style, dims: Dims, units: list[int]
    ) -> None:
        """`units` counts each sublayer's heads or neurons."""
        super().__init__()
        self.table, self.style, self.units = table, style, units
        table.build(self, config, dims, style.norm_eps)

    def weights(self) -> list[Weights]:
        return self.table.read(self, self.units[0])

    @torch.no_grad()
    def copy_from(self, wider: "Layer") -> None:
        """Takes the leading block of each of its parts."""
        for own, source in zip(weights := self.weights(), wider.weights(), strict=True):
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
        attention, cross, ffn = bind(weights or self.weights(), self.style, size, tokens)

        seen = attention.norm_before(x)
        if cache is None and tokens.read is None and tokens.bias is None:
            x = attention.add_output(x, seen)  # the steps below, as one op
        else:
            q, keys = attention.project(seen)
            keys = keys if cache is None else cache.append(keys)
            change = attention.out(attention.attend(q, keys))
            x = attention.add(tokens.keep_read(x), change)  # fewer rows only in the last layer

        if cross is not None and source is not None:
            q = cross.query(cross.norm_before(x))
            x = cross.add(x, cross.out(cross.attend(q, cross.keys(source))))

        return ffn.add_output(x, ffn.norm_before(x))
