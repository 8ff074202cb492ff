"""The steps that a layer is written in, each as a call of a checked op.

Sizes say which part of an input is in use. `rows` is None for [batch, tokens, width].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..offsets import Offsets
from ..ops.attention import attention
from ..ops.dropout import dropout
from ..ops.embedding import sliced_embedding
from ..ops.gate import gated
from ..ops.layer_norm import sliced_layer_norm, sliced_rms_norm
from ..ops.linear import sliced_linear, sliced_qkv
from ..ops.rotary import rotary
from ..size import Size, SizeLike

Rate = float | Tensor


class Norm(NamedTuple):
    """A norm's parameters. An RMSNorm is scaled as if its weight's spare channels were zero."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_rms: bool = False


class AttentionOptions(NamedTuple):
    """Attention's options: which keys a query sees by their distance, and the scores' scale."""

    causal: bool = False
    window: int | None = None
    scale: float | None = None


class Keys(NamedTuple):
    """What queries attend to: packed keys and values, or padded ones in a cache."""

    k: Tensor
    v: Tensor
    mask: Tensor | None
    offsets: Offsets | Tensor | None = None  # if packed
    length: SizeLike | None = None  # that is in use, if padded


class Steps:
    """The steps of a layer, each run at once. The recorder has the same methods."""

    def linear(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        *,
        rows: SizeLike | None,
        in_features: SizeLike,
        out_features: SizeLike,
        activation: str | None = None,
        is_recomputed: bool = False,
    ) -> Sequence[Tensor]:
        """An output for each of up to three weights. Only a single one takes an activation. If that
        `is_recomputed`, a plan keeps neither its output nor any norm's for the backward pass."""
        if len(weights) > 1:
            return sliced_qkv(x, weights, biases, out_features, in_features=in_features, rows=rows)
        first = x, weights[0], biases[0], out_features
        return [sliced_linear(*first, activation=activation, in_features=in_features, rows=rows)]

    def norm(
        self,
        x: Tensor,
        norm: Norm,
        *,
        rows: SizeLike | None,
        width: SizeLike,
        residual: Tensor | None = None,
        rate: Rate = 0.0,
    ) -> Tensor:
        """The norm of `dropout(x, rate) + residual`. An RMSNorm takes neither."""
        weight, bias, eps, is_rms = norm
        if is_rms:
            full_width = None if weight is None else len(weight)
            return sliced_rms_norm(x, weight, eps, full_width=full_width, width=width, rows=rows)
        return sliced_layer_norm(
            x, weight, bias, eps, residual=residual, dropout=rate, width=width, rows=rows
        )

    def head_norm(self, x: Tensor, norm: Norm, *, rows: SizeLike | None, width: SizeLike) -> Tensor:
        """An RMSNorm of each head."""
        assert norm.weight is not None
        used = in_use(rows, width, x.device)
        heads = (x if used is None else x.where(used, 0)).unflatten(-1, (-1, len(norm.weight)))
        out = sliced_rms_norm(heads, norm.weight, norm.eps).flatten(-2).to(x.dtype)
        return out if used is None else out.where(used, 0)

    def attention(
        self,
        q: Tensor,
        keys: Keys,
        *,
        options: AttentionOptions,
        rows: SizeLike | None,
        offsets: Offsets | Tensor | None,
        width: SizeLike,
        heads: SizeLike,
        key_heads: SizeLike | None = None,
        head_size: int | None = None,
        rate: Rate = 0.0,
        relative_bias: Tensor | None = None,
    ) -> Tensor:
        """Packed sequences fill the `rows`. `head_size` only picks a faster kernel for a plan."""
        is_shared = offsets is None and len(q) != len(keys.k)  # by the beams of a sentence
        out = attention(
            q.view(len(keys.k), -1, q.size(2)) if is_shared else q,
            keys.k,
            keys.v,
            heads,
            width=width,
            rows=rows,
            offsets=offsets,
            key_offsets=keys.offsets,
            key_length=keys.length,
            key_mask=keys.mask,
            dropout=rate,
            relative_bias=relative_bias,
            num_key_heads=key_heads,
            **options._asdict(),
        )
        return out.reshape(q.shape) if is_shared else out

    def rotary(self, x: Tensor, turns: Tensor, *, rows: SizeLike | None, width: SizeLike) -> Tensor:
        return rotary(x, turns, width=width, rows=rows)

    def gate(
        self, gate: Tensor, up: Tensor, *, rows: SizeLike | None, width: SizeLike, activation: str
    ) -> Tensor:
        return gated(gate, up, activation, rows=rows, width=width)

    def add(
        self,
        x: Tensor | None,
        change: Tensor,
        *,
        rows: SizeLike | None,
        width: SizeLike,
        rate: Rate = 0.0,
    ) -> Tensor:
        """`x + dropout(change, rate)`, where `x` may be left out."""
        change = dropout(change, rate)
        return change if x is None else x + change

    def take(
        self,
        x: Tensor,
        numbers: Tensor,
        *,
        rows: SizeLike,
        width: SizeLike,
        padding_id: int | None = None,
    ) -> Tensor:
        """The rows of `x` that have the first `rows` of these numbers. That of `padding_id` gets
        no gradient."""
        if not len(x) and not len(numbers):
            return x[numbers]
        return sliced_embedding(numbers, x, width, padding_idx=padding_id, rows=rows)

    def put(self, cache: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        """Writes each sequence's new tokens into the cache, and returns that."""
        return cache.index_copy_(1, slots, x)


def in_use(rows: SizeLike | None, width: SizeLike, device: torch.device) -> Tensor | None:
    """A mask for torch's operators, which would read the undefined values beyond a `Size`."""
    used = None
    for size, shape in (width, (-1,)), (rows, (-1, 1)):
        if isinstance(size, Size):
            inside = (torch.arange(size.capacity, device=device) < size.value).view(shape)
            used = inside if used is None else used & inside
    return used
