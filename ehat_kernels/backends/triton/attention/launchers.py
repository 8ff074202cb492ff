"""Chooses between attention's two kernels, and launches their passes.

Both take the same leading arguments and keep the same statistics, so either one's backward pass
can follow the other's forward pass.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import host
from ...interface import UNLIMITED, AttentionSpec, Bias
from ..launch import ceil_div, dot_precision, dropout_args, scalar_args, size_args, unit_stride
from ..tiles import table
from . import blocks
from .common import FORWARD, KEY_VALUE_GRADS, QUERY_GRAD
from .fixed_kernel import STRIDE_LIMIT, fixed_attention_kernel
from .general_kernel import attention_kernel

_CHUNK = 64
_FORWARD, _BACKWARD = (FORWARD.value,), (QUERY_GRAD.value, KEY_VALUE_GRADS.value)
_NO_BIAS = None, 0, 0, 0, 0, -1


class _Launch(NamedTuple):
    row: str  # of the tile table
    is_over_keys: bool
    options: dict[str, object]  # the compile-time arguments that are not the block's


class _Plan(NamedTuple):
    is_fixed: bool
    launches: list[_Launch]


@cache
def _plan(
    passes: tuple[int, ...],
    size: int | None,
    dtype: torch.dtype,
    precision: str,
    on_device: bool,
    is_aligned: bool,
    needs_general: bool,
    is_grouped: bool,
    is_scaled: bool,
    is_windowed: bool,
    has_dropout: bool,
) -> _Plan:
    """All that follows from a call's options. `size` is None if only the device knows it."""
    if not is_aligned or dtype.itemsize != 2:
        variants = ["any"]
    elif size is None:
        variants = ["aligned", "any"]
    elif needs_general:
        variants = ["any" if size % 8 else "aligned"]
    else:
        variants = [blocks.variant(size, dtype, on_device=on_device)]
    is_fixed = variants[0].startswith("head")
    launches = []
    for which in passes:
        for variant in variants:
            options: dict[str, object] = {"PASS": which, "DROPOUT": has_dropout}
            if size and is_fixed:
                options.update(WINDOWED=is_windowed, SIZE=size, PADDED=blocks.padded_size(size))
            else:
                options.update(GROUPED=is_grouped, SCALED=is_scaled, PRECISION=precision)
                options.update(ALIGN=8 if variant == "aligned" else 1, CHUNK=_CHUNK)
            row = f"attention {blocks.PASSES[which]}, {variant}"
            launches.append(_Launch(row, which == KEY_VALUE_GRADS.value, options))
    return _Plan(is_fixed, launches)


def _bias_args(bias: Bias) -> tuple[Tensor | int, ...]:
    values = bias.values
    pairs = zip(values.shape, values.stride(), strict=True)
    strides = (step if size > 1 else 0 for size, step in pairs)
    return values, *strides, values.size(3) // 2 if bias.is_relative else -1


def _launch(
    passes: tuple[int, ...],
    spec: AttentionSpec,
    qkv: Sequence[Tensor],
    tensors: tuple[object, ...],
    bias_grad: Tensor | None,
) -> None:
    """`tensors` are the kernels' `out`, `stats`, `grad`, scratch and `grads`."""
    q, k, v = map(unit_stride, qkv)
    q_batch, q_row, _, k_batch, k_row, _, v_batch, v_row, _ = q.stride() + k.stride() + v.stride()
    (batch, query_rows, width), (_, key_rows, key_width) = q.shape, k.shape
    key_length, key_length_at, heads, heads_at, key_heads, key_heads_at, _, width_at = size_args(
        spec.key_length, spec.heads, spec.key_heads or spec.heads, spec.width
    )
    size, scale, bias, offsets = spec.head_size, spec.scale, spec.bias, spec.query_offsets
    on_device = not (isinstance(spec.heads, int) and isinstance(spec.width, int))
    if size is None and not on_device:
        size = width // heads
    dtype, device = q.dtype, q.device
    row_bits = width | key_width | q_row | k_row | v_row  # as aligned and as large as the worst
    is_fixed, launches = _plan(
        passes, size, dtype, dot_precision(dtype),
        on_device,
        (row_bits | q_batch | k_batch | v_batch) % 8 == 0,
        bias is not None or row_bits >= STRIDE_LIMIT,
        spec.key_heads is not None,
        scale is not None,
        spec.reach_back < UNLIMITED,
        spec.dropout is not None,
    )  # fmt: skip
    if scale is None:
        scale = size**-0.5 if size else 1.0
    if size and is_fixed:  # the kernel clamps the counts to these, and so stays inside the tensors
        heads, key_heads = min(heads, width // size), min(key_heads, key_width // size)
    arguments: tuple[object, ...] = (
        q, k, v, *tensors, q_batch, q_row, k_batch, k_row, v_batch, v_row,
        offsets, spec.key_offsets, spec.key_mask, batch * query_rows, query_rows,
        key_length, key_length_at, heads, heads_at, key_heads, key_heads_at, width, key_width,
        spec.reach_back, spec.reach_ahead, *scalar_args(scale), *dropout_args(spec.dropout),
    )  # fmt: skip
    if not is_fixed:
        # Where the size is unknown, each head ends in at most one partial chunk.
        slots = heads * ceil_div(size, _CHUNK) if size else heads + (width - 1) // _CHUNK
        bias_args = _NO_BIAS if bias is None else _bias_args(bias)
        arguments += (bias_grad, *bias_args, width_at, len(launches) // len(passes) - 1, slots)

    sequences, tiles = batch if offsets is None else offsets.numel() - 1, table(device)
    for row, is_over_keys, options in launches:
        block = tiles[row]
        # A sequence gets programs for the mean length. Those of a longer one take several blocks.
        rows = batch * (key_rows if is_over_keys else query_rows)
        shares = ceil_div(rows, (sequences or 1) * block.rows)
        if is_fixed:
            fixed_attention_kernel(
                sequences * (key_heads if is_over_keys else heads) * shares, device,
                *arguments, shares, **options,
                ROWS=block.rows, STEP=block.step, STAGES=block.stages, num_warps=block.warps,
            )  # fmt: skip
        else:
            attention_kernel(
                sequences * slots * shares, device, *arguments, shares, **options,
                BLOCK=block.rows, num_warps=block.warps, num_stages=block.stages,
            )  # fmt: skip


def attention_forward(
    spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
) -> None:
    _launch(_FORWARD, spec, qkv, (out, stats, None, None, None), None)


def attention_backward(
    spec: AttentionSpec,
    qkv: Sequence[Tensor],
    out: Tensor,
    stats: Tensor,
    grad: Tensor,
    qkv_grads: Sequence[Tensor],
    bias_grad: Tensor | None,
) -> None:
    if bias_grad is not None and spec.bias and spec.bias.is_relative and host.must_repeat_exactly():
        raise RuntimeError(
            "Triton sums a relative_bias's gradient in any order; for deterministic algorithms, "
            "use the back end library"
        )
    heads, _, queries = stats.shape
    scratch = stats.new_empty(heads, queries, 2)  # from the first pass to the second
    tensors = out.contiguous(), stats.contiguous(), grad.contiguous(), scratch, tuple(qkv_grads)
    _launch(_BACKWARD, spec, qkv, tensors, bias_grad)
