"""Casts a linear call's operands to 16 bits, so that the matmuls' loops convert nothing.

One launch fills the active blocks of the copies of an input and its weights. They serve that call
and its backward pass alone, and so cannot go stale.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....memory import empty_in_same_order, empty_like
from ...interface import LinearSpec
from ..common import active, aligned, load, store
from ..launch import Kernel, alignment, alike, ceil_div, size_args
from .main_loop import pick

_LINES, _SPAN = 16, 256


@triton.jit
def _cast_tile(
    source: tl.tuple,
    copy: tl.tuple,
    tile: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    ALIGN: tl.constexpr,
    LINES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each matrix is (pointer, the stride of its lines)."""
    across = tl.maximum(tl.cdiv(length, SPAN), 1)
    i = (tile // across * LINES + tl.arange(0, LINES)[:, None]).to(tl.int64)
    j = tile % across * SPAN + tl.arange(0, SPAN)[None, :]
    inside = (i < lines) & (j < aligned(length, ALIGN))
    values = load(source[0] + i * aligned(source[1], ALIGN) + j, inside)
    store(copy[0] + i * aligned(copy[1], ALIGN) + j, values, inside)


@Kernel
def cast_operands_kernel(
    x: tl.tensor,
    x_copy: tl.tensor,
    weights: tl.tuple,
    copies: tl.tuple,
    x_stride: tl.int64,
    weight_stride: tl.int64,
    copy_stride: tl.int64,
    x_tiles: tl.int32,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    k: tl.int32,
    k_at: tl.int64,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    LINES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    tile, depth = tl.program_id(0), active(k, k_at)
    if tile < x_tiles:
        if x is not None:
            _cast_tile((x, x_stride), (x_copy, k), tile, active(m, m_at), depth, ALIGN, LINES, SPAN)
    elif weights is not None:
        tile, which = (tile - x_tiles) // len(weights), (tile - x_tiles) % len(weights)
        weight, copy = (pick(weights, which), weight_stride), (pick(copies, which), copy_stride)
        if TRANSPOSED:
            _cast_tile(weight, copy, tile, depth, active(n, n_at), ALIGN, LINES, SPAN)
        else:
            _cast_tile(weight, copy, tile, active(n, n_at), depth, ALIGN, LINES, SPAN)


def _tiles(lines: int, length: int) -> int:
    return ceil_div(lines, _LINES) * ceil_div(length, _SPAN)


def linear_operands(
    spec: LinearSpec, x: Tensor, weights: Sequence[Tensor], for_backward: bool
) -> Sequence[Tensor]:
    dtype, weight = spec.dtype, weights[0]
    if dtype == torch.float32:
        return x, *weights
    count, strides, (x_stride, x_step) = len(weights), weight.stride(), x.stride()
    if x_step != 1 or 1 not in strides or (count > 1 and not alike(weights)):
        return [whole.to(dtype) for whole in (x, *weights)]
    casts_x, casts_weights = x.dtype != dtype, weight.dtype != dtype
    if not casts_x and not casts_weights:
        return x, *weights
    x_copy = empty_like(x, dtype) if casts_x else x
    copies = tuple([empty_in_same_order(w, dtype) for w in weights]) if casts_weights else weights
    sizes = size_args(spec.rows, spec.out_features, spec.in_features)
    (m, n, k), is_transposed = sizes[::2], strides[1] != 1
    x_tiles = _tiles(m, k) if casts_x else 0
    tiles = _tiles(k, n) if is_transposed else _tiles(n, k)
    steps = x_stride, strides[is_transposed], copies[0].stride()[is_transposed]
    cast_operands_kernel(
        x_tiles + (tiles * count if casts_weights else 0),
        x.device,
        *((x, x_copy) if casts_x else (None, None)),
        *((tuple(weights), copies) if casts_weights else (None, None)),
        *(*steps, x_tiles, *sizes),
        TRANSPOSED=is_transposed,
        ALIGN=alignment(spec.in_features, spec.out_features if is_transposed else 0, *steps),
        LINES=_LINES,
        SPAN=_SPAN,
    )
    return x_copy, *copies
