"""The module that holds a layer's weights. `sublayers.py` has what it computes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ehat_kernels import plans

from ...types import Config
from .groups import regrouped
from .packing import Memory, Tokens
from .parts import Dims, LayerTable, OffsetRMSNorm, Weights, parameter
from .sizes import LayerSizes, SizeLike
from .sublayers import KVCache, LayerConfig, Operands, Parameters, Sublayer, describe, sublayers_of


class LayerExtras(NamedTuple):
    """What only a decoder's layer gets. Decoding reads the `weights` once for all its steps."""

    source: Memory | plans.Keys | None = None
    cache: KVCache | None = None
    weights: list[Weights] | None = None


NO_EXTRAS = LayerExtras()


class Layer(GradientCheckpointingLayer):
    """One transformer layer of any family. `units` counts each sublayer's heads or neurons."""

    def __init__(
        self,
        config: Config,
        table: LayerTable,
        layer_config: LayerConfig,
        dims: Dims,
        units: list[int],
    ) -> None:
        super().__init__()
        self.table, self.layer_config, self.units = table, layer_config, units
        self.group_size, self._head_size = dims.group, dims.head
        table.build(self, config, dims, layer_config)

    def weights(self, heads: SizeLike = 0, group_size: SizeLike = 0) -> list[Weights]:
        """Each sublayer's weights. With a `group_size`, as a subnet of such groups reads them."""
        weights = self.table.read(self, self.units[0])
        if group_size:
            weights[0] = regrouped(weights[0], heads, group_size, self.group_size, self._head_size)
        return weights

    def operands(self, size: LayerSizes, tokens: Tokens, extras: LayerExtras) -> Operands:
        source, cache, weights = extras
        weights = weights or self.weights(size.num_heads, size.group_size)
        sublayers = [
            Parameters(matrices, biases, _norm(norm), [*map(_norm, head_norms)], _norm(last_norm))  # type: ignore[list-item]
            for _, norm, matrices, biases, head_norms, last_norm, _ in map(Weights.folded, weights)
        ]
        cos_sin = bias = None
        if tokens.cos_sin and (rotary := self.layer_config.rotary):
            cos_sin = tokens.cos_sin[rotary]
        if tokens.bias is not None and size.num_heads != 0:
            keys = cache.filled.k.size(1) if cache else tokens.rows
            bias = tokens.bias(size.num_heads, keys if isinstance(keys, int) else keys.capacity)  # type: ignore[union-attr]
            bias = bias.to(torch.promote_types(bias.dtype, torch.float32))
        return Operands(sublayers, size, tokens, cos_sin, bias, source, cache)

    def sublayers(
        self, size: LayerSizes, tokens: Tokens, extras: LayerExtras = NO_EXTRAS
    ) -> list[Sublayer]:
        """The sublayers, to be run step by step by those who look at what passes between."""
        operands = self.operands(size, tokens, extras)
        return sublayers_of(plans.Steps(), self.layer_config, operands)

    @torch.no_grad()
    def copy_from(self, wider: "Layer") -> None:
        """Takes the leading block of each of its parts."""
        sources = wider.weights(self.units[0], self.group_size)
        for sublayer, source in zip(weights := self.weights(), sources, strict=True):
            for target, whole in zip(sublayer.tensors(), source.tensors(), strict=True):
                target.copy_(whole[tuple(map(slice, target.shape))])
        self.table.write(self, weights, self.units[0])
        originals, modules = dict(wider.named_parameters()), dict(wider.named_modules())
        for name, copied in self.named_parameters():
            if module := modules.get(
                name.rpartition(".")[0]
            ):  # which may stack its parts otherwise
                copied.requires_grad_(originals.get(name, next(module.parameters())).requires_grad)

    def forward(
        self, x: Tensor, size: LayerSizes, tokens: Tokens, extras: LayerExtras = NO_EXTRAS
    ) -> Tensor:
        layer, operands = describe(self.layer_config), self.operands(size, tokens, extras)
        if tokens.distances is not None:  # whose terms are torch's operators, which no plan has
            return layer(plans.Steps(), x, operands)
        return plans.run(layer, x, operands)


def _norm(module: nn.LayerNorm | nn.RMSNorm | nn.Identity | None) -> plans.Norm | None:
    if module is None or isinstance(module, nn.Identity):
        return None
    if isinstance(module, OffsetRMSNorm):
        return plans.Norm(module.gain, None, module.eps or 0, is_rms=True)
    is_rms = isinstance(module, nn.RMSNorm)
    bias = None if is_rms else parameter(module, "bias")
    return plans.Norm(parameter(module, "weight"), bias, module.eps or 0, is_rms=is_rms)
