"""16-bit twins of a linear call's operands, so that the matmuls' loops convert nothing.

One launch fills the active blocks of an input's twin and its weights'. They serve that call and
its backward pass alone, and so cannot go stale.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....memory import empty_like, empty_twin
from ...interface import LinearSpec
from ..common import active, aligned, load, store
from ..launch import Kernel, alignment, alike, ceil_div, size_args
from .main_loop import pick

_LINES, _SPAN = 16, 256


@triton.jit
def _narrow(
    source: tl.tuple,
    twin: tl.tuple,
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
    store(twin[0] + i * aligned(twin[1], ALIGN) + j, values, inside)


@Kernel
def twins_kernel(
    x: tl.tensor,
    x_twin: tl.tensor,
    weights: tl.tuple,
    twins: tl.tuple,
    x_stride: tl.int64,
    weight_stride: tl.int64,
    twin_stride: tl.int64,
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
            _narrow((x, x_stride), (x_twin, k), tile, active(m, m_at), depth, ALIGN, LINES, SPAN)
    elif weights is not None:
        tile, which = (tile - x_tiles) // len(weights), (tile - x_tiles) % len(weights)
        weight, twin = (pick(weights, which), weight_stride), (pick(twins, which), twin_stride)
        if TRANSPOSED:
            _narrow(weight, twin, tile, depth, active(n, n_at), ALIGN, LINES, SPAN)
        else:
            _narrow(weight, twin, tile, active(n, n_at), depth, ALIGN, LINES, SPAN)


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
    narrows_x, narrows_weights = x.dtype != dtype, weight.dtype != dtype
    if not narrows_x and not narrows_weights:
        return x, *weights
    x_twin = empty_like(x, dtype) if narrows_x else x
    twins = tuple([empty_twin(w, dtype) for w in weights]) if narrows_weights else weights
    sizes = size_args(spec.rows, spec.out_features, spec.in_features)
    (m, n, k), is_transposed = sizes[::2], strides[1] != 1
    x_tiles, tiles = _tiles(m, k) * narrows_x, _tiles(k, n) if is_transposed else _tiles(n, k)
    steps = x_stride, strides[is_transposed], twins[0].stride()[is_transposed]
    twins_kernel(
        x_tiles + tiles * count * narrows_weights,
        x.device,
        *((x, x_twin) if narrows_x else (None, None)),
        *((tuple(weights), twins) if narrows_weights else (None, None)),
        *(*steps, x_tiles, *sizes),
        TRANSPOSED=is_transposed,
        ALIGN=alignment(spec.in_features, spec.out_features if is_transposed else 0, *steps),
        LINES=_LINES,
        SPAN=_SPAN,
    )
    return x_twin, *twins
