"""The transformer layer of every family. Training, scoring and decoding all run it."""

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..types import Config
from .kv_cache import Keys, KVCache
from .packing import Memory, Tokens
from .parts import Dims, LayerTable, Weights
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
        return self.table.read(self)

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
        if cache is None and tokens.read is None:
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
