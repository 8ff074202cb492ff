"""A layer's steps as calls of the ops, with the weights, sizes and tokens bound once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ehat_kernels as ek

from .kv_cache import Keys
from .packing import Memory, Tokens
from .parts import Weights
from .rotary import Rotary
from .sizes import LayerSizes, Rate, SizeLike

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Mask(NamedTuple):
    causal: bool = False
    window: int | None = None
    scale: float | None = None


class Style(NamedTuple):
    """All that a layer's arithmetic depends on, beside its sizes."""

    activation: str
    norm_eps: float
    pre_norm: bool
    mask: Mask
    rotary: Rotary | None = None
    input_is_normed: bool = False  # so that attention has no norm of its own


class Sublayer:
    """It widens `tokens` to `inner` channels, and gives the rows that are read."""

    def __init__(
        self, weights: Weights, style: Style, tokens: Tokens, inner: SizeLike, dropout: Rate
    ) -> None:
        _, self._norm, self._matrices, self._biases, self._head_norms = weights
        self._style, self._tokens, self._inner, self._dropout = style, tokens, inner, dropout
        self._width, self._read = tokens.width, tokens.after_reading()

    def norm_before(self, x: Tensor) -> Tensor:
        norm, rows = self._norm, self._tokens.rows
        if not self._style.pre_norm or type(norm) is nn.Identity:
            return x
        if isinstance(norm, nn.RMSNorm):
            gain, eps = norm.weight, self._style.norm_eps
            return ek.sliced_rms_norm(
                x, gain, eps, full_width=len(gain), width=self._width, rows=rows
            )
        return ek.sliced_layer_norm(
            x, norm.weight, norm.bias, norm.eps, width=self._width, rows=rows
        )

    def inner(self, seen: Tensor) -> Tensor:
        """The last projection's input."""
        raise NotImplementedError

    def out(self, x: Tensor) -> Tensor:
        weight, bias, rows = self._matrices[-1], self._biases[-1], self._read.rows
        return ek.sliced_linear(x, weight, bias, self._width, in_features=self._inner, rows=rows)

    def add(self, x: Tensor, change: Tensor) -> Tensor:
        """Dropout, the residual, and the norm unless it came before."""
        if self._style.pre_norm:
            return x + dropped(change, self._dropout)
        norm, rate, width, rows = self._norm, self._dropout, self._width, self._read.rows
        return ek.sliced_layer_norm(
            change,
            norm.weight,
            norm.bias,
            norm.eps,
            residual=x,
            dropout=rate,
            width=width,
            rows=rows,
        )

    def _ending(self) -> ek.AddNorm | None:
        """`add`, for an op to end with. A residual without a norm is left to the caller."""
        norm, rate = self._norm, self._dropout
        return None if self._style.pre_norm else ek.AddNorm(norm.weight, norm.bias, norm.eps, rate)

    def _beginning(self) -> ek.PreNorm | None:
        """`norm_before` and `add`, for an op. Those have no biases and no dropout."""
        if type(norm := self._norm) is nn.Identity or drops(self._dropout):
            return None
        return ek.PreNorm(norm.weight, norm.eps, isinstance(norm, nn.RMSNorm), len(norm.weight))

    def _widened(self, x: Tensor, activation: str | None = None) -> Tensor:
        first, rows = (self._matrices[0], self._biases[0], self._inner), self._read.rows
        return ek.sliced_linear(
            x, *first, activation=activation, in_features=self._width, rows=rows
        )


class Attention(Sublayer):
    def __init__(
        self, weights: Weights, style: Style, size: LayerSizes, tokens: Tokens, is_cross: bool
    ) -> None:
        super().__init__(weights, style, tokens, size.attention_width, size.output_dropout)
        self._heads = size.cross_heads if is_cross else size.num_heads
        self._mask, self._rate = _UNMASKED if is_cross else style.mask, size.attention_dropout
        self._key_heads, self._key_width = size.key_heads or None, size.key_width or self._inner

    def inner(self, seen: Tensor) -> Tensor:
        return self.attend(*self.project(seen))

    @property
    def is_one_op(self) -> bool:
        return self._tokens.read is None and self._tokens.bias is None and not self._head_norms

    def add_output(self, x: Tensor) -> Tensor:
        """Self-attention and `add` as one autograd node, which spares a tenth of Python's time."""
        tokens, ending = self._tokens, self._ending()
        if tokens.turns and tokens.offsets is not None and self._style.rotary:
            beginning = self._beginning()
            out = ek.sliced_rotary_attention(
                x if beginning else self.norm_before(x),
                self._matrices,
                self._biases,
                self._heads,
                self._key_heads or self._heads,
                turns=tokens.turns[self._style.rotary],
                offsets=tokens.offsets,
                key_mask=tokens.key_mask,
                causal=self._mask.causal,
                window=self._mask.window,
                dropout=self._rate,
                pre_norm=beginning,
                width=self._width,
                rows=tokens.rows,
            )
            return out if beginning else self.add(x, out)
        out = ek.sliced_multi_head_attention(
            self.norm_before(x),
            self._matrices,
            self._biases,
            self._heads,
            attention_width=self._inner,
            offsets=tokens.offsets,
            key_mask=tokens.key_mask,
            dropout=self._rate,
            add_norm=ending,
            width=self._width,
            rows=tokens.rows,
            **self._mask._asdict(),
        )
        return out if ending else self.add(x, out)

    def project(self, x: Tensor) -> tuple[Tensor, Keys]:
        """The queries of the rows that are read, and the keys and values of all."""
        tokens = self._tokens
        if tokens.read is not None or self._key_heads:
            q, keys = self.query(tokens.keep_read(x)), self.keys(Memory(x, tokens))
        else:
            q, k, v = self._projected(x, tokens, slice(0, 3))
            keys = Keys(k, v, tokens.key_mask, tokens.offsets)
        if not tokens.turns or self._style.rotary is None:
            return q, keys
        turns, k = tokens.turns[self._style.rotary], keys.k
        if norms := self._head_norms:
            q = _each_head(norms[0], q, self._inner, self._read.rows)
            k = _each_head(norms[1], k, self._key_width, tokens.rows)
        q = ek.rotary(q, tokens.keep_read(turns), width=self._inner, rows=self._read.rows)
        return q, keys._replace(k=ek.rotary(k, turns, width=self._key_width, rows=tokens.rows))

    def query(self, x: Tensor) -> Tensor:
        return self._widened(x)

    def keys(self, source: Memory | Keys) -> Keys:
        if isinstance(source, Keys):
            return source
        k, v = self._projected(*source, slice(1, 3))
        return Keys(k, v, source.tokens.key_mask, source.tokens.offsets)

    def attend(self, q: Tensor, keys: Keys) -> Tensor:
        if keys.offsets is None and len(q) != len(keys.k):  # a sentence's beams share its source
            return self.attend(q.view(len(keys.k), -1, q.size(2)), keys).reshape(q.shape)
        bias = self._tokens.bias and self._tokens.bias(self._heads, keys.k.size(-2))
        return ek.attention(
            q,
            keys.k,
            keys.v,
            self._heads,
            width=self._inner,
            rows=self._read.rows,
            offsets=self._read.offsets,
            key_offsets=keys.offsets,
            key_length=keys.length,
            key_mask=keys.mask,
            causal=self._mask.causal,
            window=self._mask.window,
            scale=self._mask.scale,
            dropout=self._rate,
            relative_bias=bias,
            num_key_heads=self._key_heads,
        )

    def _projected(self, x: Tensor, tokens: Tokens, parts: slice) -> tuple[Tensor, ...]:
        own = self._matrices[parts], self._biases[parts], self._key_width
        return ek.sliced_qkv(x, *own, in_features=tokens.width, rows=tokens.rows)


class FeedForward(Sublayer):
    def __init__(self, weights: Weights, style: Style, size: LayerSizes, tokens: Tokens) -> None:
        super().__init__(weights, style, tokens, size.ffn_size, size.ffn_dropout)
        self._rate, self._is_gated = size.activation_dropout, len(self._matrices) == 3

    def inner(self, seen: Tensor) -> Tensor:
        if not self._is_gated:
            return self._widened(seen, self._style.activation)
        own = self._matrices[:2], self._biases[:2], self._inner
        gate, up = ek.sliced_qkv(seen, *own, in_features=self._width, rows=self._read.rows)
        return _GATES[self._style.activation](gate) * up

    def add_output(self, x: Tensor) -> Tensor:
        """The whole sublayer, in one op as far as that goes: it has no dropout inside."""
        activation, ending = self._style.activation, self._ending()
        if drops(self._rate):
            return self.add(x, self.out(ek.dropout(self.inner(self.norm_before(x)), self._rate)))
        own, rows = (self._matrices, self._biases, self._inner), self._read.rows
        if self._is_gated:
            beginning = self._beginning()
            seen = x if beginning else self.norm_before(x)
            out = ek.sliced_gated_feed_forward(
                seen, *own, pre_norm=beginning, activation=activation, width=self._width, rows=rows
            )
            return out if beginning else self.add(x, out)
        out = ek.sliced_feed_forward(
            self.norm_before(x),
            *own,
            add_norm=ending,
            activation=activation,
            width=self._width,
            rows=rows,
        )
        return out if ending else self.add(x, out)


_UNMASKED = Mask()


def bind(
    weights: list[Weights], style: Style, size: LayerSizes, tokens: Tokens
) -> tuple[Attention, Attention | None, FeedForward]:
    read = tokens.after_reading()
    return (
        Attention(weights[0], style, size, tokens, False),
        Attention(weights[1], style, size, read, True) if len(weights) == 3 else None,
        FeedForward(weights[-1], style, size, read),
    )


def _each_head(norm: nn.RMSNorm, x: Tensor, width: SizeLike, rows: SizeLike | None) -> Tensor:
    """In a graph, spare rows and heads are undefined both ways, and must not reach the gain."""
    used = None
    for size, shape in (width, (-1,)), (rows, (-1, 1)):
        if isinstance(size, ek.Size):
            own = (torch.arange(size.capacity, device=x.device) < size.value).view(shape)
            used = own if used is None else used & own
    heads = (x if used is None else x.where(used, 0)).unflatten(-1, (-1, len(norm.weight)))
    out = ek.sliced_rms_norm(heads, norm.weight, norm.eps or 0.0).flatten(-2).to(x.dtype)
    return out if used is None else out.where(used, 0)


def dropped(x: Tensor, rate: Rate) -> Tensor:
    """Without the op's checks where there is no dropout, since decoding would feel them."""
    return ek.dropout(x, rate) if drops(rate) else x


def drops(rate: Rate) -> bool:
    return isinstance(rate, Tensor) or rate != 0
