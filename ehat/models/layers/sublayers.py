"""The transformer layer of every family, written once as steps that are either run or recorded.

A recording is shared by all operands of one structure. So the code here may ask whether an operand
is None or 0, but not what it holds.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

import ehat_kernels as ek
from ehat_kernels.plans import AttentionOptions, Description, Keys, Norm, Steps

from .disentangled import disentangled_attention
from .packing import Memory, Tokens
from .rotary import Rotary
from .sizes import LayerSizes, Rate, SizeLike


class KVCache(NamedTuple):
    """One layer's buffers of [rows, tokens, width], as they will be once `slots` are filled."""

    filled: Keys
    slots: Tensor


class Parameters(NamedTuple):
    """One sublayer's tensors. The last matrix leads back to the hidden size."""

    matrices: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    norm: Norm | None
    head_norms: Sequence[Norm]  # of each query head, and of each key head
    output_norm: Norm | None = None


class Operands(NamedTuple):
    """All that a layer reads beside its input."""

    sublayers: Sequence[Parameters]  # self-attention, any attention to a source, and the FFN
    size: LayerSizes
    tokens: Tokens
    cos_sin: Tensor | None = None  # of each row's rotary position
    relative_bias: Tensor | None = None
    source: Memory | Keys | None = None
    cache: KVCache | None = None


class LayerConfig(NamedTuple):
    """All that a layer's arithmetic depends on, beside its operands."""

    activation: str
    norm_eps: float
    pre_norm: bool
    attention_options: AttentionOptions
    rotary: Rotary | None = None
    input_is_normed: bool = False  # so that attention has no norm of its own


@cache
def describe(config: LayerConfig) -> Description:
    """The layer as a function of steps. Layers of one config share it, and so its recordings."""

    def layer(steps: Steps, x: Tensor, operands: Operands) -> Tensor:
        for sublayer in sublayers_of(steps, config, operands):
            x = sublayer.add(x, sublayer.out(sublayer.inner(sublayer.norm_before(x))))
        return x

    return layer


def sublayers_of(steps: Steps, config: LayerConfig, operands: Operands) -> list["Sublayer"]:
    """The sublayers that run. Only the last layer reads fewer rows than it gets, and its attention
    drops the others."""
    later = operands._replace(tokens=operands.tokens.after_reading())
    sublayers: list[Sublayer] = []
    if operands.size.num_heads != 0:
        sublayers.append(SelfAttention(steps, config, operands))
    if operands.source is not None:
        sublayers.append(CrossAttention(steps, config, later))
    if operands.size.ffn_size != 0:
        sublayers.append(FeedForward(steps, config, later))
    return sublayers


class Sublayer:
    """A residual branch: it widens the tokens to `inner_width`, and adds to the rows read."""

    place: int  # of its parameters among the operands

    def __init__(self, steps: Steps, config: LayerConfig, operands: Operands) -> None:
        self.steps, self.config, self.operands = steps, config, operands
        self.size, self.tokens = operands.size, operands.tokens
        self.read = self.tokens.after_reading()
        self.parameters = operands.sublayers[self.place]
        self.inner_width, self.output_dropout = self.size.attention_width, self.size.output_dropout

    def norm_before(self, x: Tensor) -> Tensor:
        if not self.config.pre_norm or (norm := self.parameters.norm) is None:
            return x
        return self.steps.norm(x, norm, rows=self.tokens.rows, width=self.tokens.width)

    def inner(self, x: Tensor) -> Tensor:
        """The last projection's input."""
        raise NotImplementedError

    def out(self, inner: Tensor) -> Tensor:
        read = self.read._replace(width=self.inner_width)
        return self.project(inner, read, slice(-1, None), self.tokens.width)[0]

    def add(self, x: Tensor, change: Tensor) -> Tensor:
        """Dropout, the residual, and the norm unless it came before."""
        x = self.keep_read(x, self.tokens.width)
        rate, norm = self.output_dropout, self.parameters.norm
        rows, width = self.read.rows, self.read.width
        if (output_norm := self.parameters.output_norm) is not None:
            change = self.steps.norm(change, output_norm, rows=rows, width=width)
        if self.config.pre_norm or norm is None:
            return self.steps.add(x, change, rows=rows, width=width, rate=rate)
        return self.steps.norm(change, norm, rows=rows, width=width, residual=x, rate=rate)

    def project(
        self,
        x: Tensor,
        tokens: Tokens,
        parts: slice,
        width: SizeLike,
        activation: str | None = None,
    ) -> Sequence[Tensor]:
        return self.steps.linear(
            x,
            self.parameters.matrices[parts],
            self.parameters.biases[parts],
            rows=tokens.rows,
            in_features=tokens.width,
            out_features=width,
            activation=activation,
            is_recomputed=activation is not None and tokens.recomputes_ffn,
        )

    def keep_read(self, x: Tensor, width: SizeLike) -> Tensor:
        if (read := self.tokens.read) is None:
            return x
        return self.steps.take(x, read.numbers, rows=read.packing.rows, width=width)


class SelfAttention(Sublayer):
    place = 0

    def inner(self, x: Tensor) -> Tensor:
        steps, size, tokens, read = self.steps, self.size, self.tokens, self.read
        width, key_width = size.attention_width, size.key_width or size.attention_width
        if tokens.read is None and not size.key_width:
            q, k, v = self.project(x, tokens, slice(0, 3), width)
        else:
            (q,) = self.project(self.keep_read(x, tokens.width), read, slice(0, 1), width)
            k, v = self.project(x, tokens, slice(1, 3), key_width)

        if norms := self.parameters.head_norms:
            q = steps.head_norm(q, norms[0], rows=read.rows, width=width)
            k = steps.head_norm(k, norms[1], rows=tokens.rows, width=key_width)
        if (cos_sin := self.operands.cos_sin) is not None:
            read_cos_sin = self.keep_read(cos_sin, size.head_size)
            q = steps.rotary(q, read_cos_sin, rows=read.rows, width=width)
            k = steps.rotary(k, cos_sin, rows=tokens.rows, width=key_width)
        if distances := tokens.distances:
            table = dropped(distances.table, size.output_dropout)
            by_distance = self.project(
                table, Tokens(tokens.width, rows=len(table)), slice(2), width
            )
            return disentangled_attention((q, k, v), by_distance, distances, size)

        keys = Keys(k, v, tokens.key_mask, tokens.offsets)
        if cache := self.operands.cache:
            filled, slots = cache
            keys = filled._replace(k=steps.put(filled.k, slots, k), v=steps.put(filled.v, slots, v))
        return steps.attention(
            q,
            keys,
            options=self.config.attention_options,
            rows=read.rows,
            offsets=read.offsets,
            width=width,
            heads=size.num_heads,
            key_heads=size.key_heads or None,
            head_size=size.head_size,
            rate=size.attention_dropout,
            relative_bias=self.operands.relative_bias,
        )


class CrossAttention(Sublayer):
    place = 1

    def __init__(self, steps: Steps, config: LayerConfig, operands: Operands) -> None:
        super().__init__(steps, config, operands)
        self.inner_width = self.size.cross_width

    def keys(self) -> Keys:
        if not isinstance(source := self.operands.source, Memory):
            assert source is not None
            return source
        k, v = self.project(source.x, source.tokens, slice(1, 3), self.inner_width)
        return Keys(k, v, source.tokens.key_mask, source.tokens.offsets)

    def inner(self, x: Tensor) -> Tensor:
        (q,) = self.project(x, self.tokens, slice(0, 1), self.inner_width)
        return self.steps.attention(
            q,
            self.keys(),
            options=AttentionOptions(scale=self.config.attention_options.scale),
            rows=self.tokens.rows,
            offsets=self.tokens.offsets,
            width=self.inner_width,
            heads=self.size.cross_heads,
            head_size=self.size.head_size,
            rate=self.size.attention_dropout,
        )


class FeedForward(Sublayer):
    place = -1

    def __init__(self, steps: Steps, config: LayerConfig, operands: Operands) -> None:
        super().__init__(steps, config, operands)
        self.inner_width, self.output_dropout = self.size.ffn_size, self.size.ffn_dropout

    def inner(self, x: Tensor) -> Tensor:
        tokens, width, activation = self.tokens, self.inner_width, self.config.activation
        if len(self.parameters.matrices) == 3:
            gate, up = self.project(x, tokens, slice(0, 2), width)
            x = self.steps.gate(gate, up, rows=tokens.rows, width=width, activation=activation)
        else:
            (x,) = self.project(x, tokens, slice(0, 1), width, activation)
        if drops(rate := self.size.activation_dropout):
            x = self.steps.add(None, x, rows=tokens.rows, width=width, rate=rate)
        return x


def dropped(x: Tensor, rate: Rate) -> Tensor:
    """Applies dropout. At a rate of 0 it skips the op's checks, since decoding would feel them."""
    return ek.dropout(x, rate) if drops(rate) else x


def drops(rate: Rate) -> bool:
    return isinstance(rate, Tensor) or rate != 0
