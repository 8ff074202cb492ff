"""Deals attention out among programs.

A program owns a block of rows and one fixed-size chunk of one head's channels, and loops over all
of the head's chunks for the scores. Wide heads so repeat that product, but one compiled kernel
serves every head size, and none outgrows shared memory.

16-bit heads whose size 8 divides have a second variant, with vector loads and larger blocks. Where
the size is device data both are launched, and the one that does not apply returns at once.
"""

import math
from collections.abc import Sequence
from itertools import product

import triton
import triton.language as tl
from torch import Tensor

from ...size import capacity
from .. import host
from ..interface import AttentionSpec, Bias
from .attention_passes import forward, key_value_grads, query_grad
from .blocks import PASSES
from .common import active, aligned, scalar
from .dropout import mask_key
from .launch import (
    Kernel,
    ceil_div,
    dot_precision,
    dropout_args,
    scalar_args,
    size_args,
    unit_stride,
)
from .tiles import table

FORWARD, QUERY_GRAD, KEY_VALUE_GRADS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_CHUNK = 64


@triton.jit
def _extent(offsets: tl.tensor, number: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """A sequence's first row and its length, clamped to the rows that exist."""
    if offsets is not None:
        first = tl.minimum(tl.maximum(tl.load(offsets + number), 0), rows).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(offsets + number + 1), first), rows).to(tl.int32)
    else:
        first, end = rows * 0, rows
    return first.to(tl.int64), end - first


@Kernel
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    grads: tl.tuple,
    bias_grad: tl.tensor,
    bias: tl.tensor,
    bias_sequence: tl.int64,
    bias_head: tl.int64,
    bias_query: tl.int64,
    bias_key: tl.int64,
    bias_reach: tl.int32,
    q_batch: tl.int64,
    q_row: tl.int64,
    k_batch: tl.int64,
    k_row: tl.int64,
    v_batch: tl.int64,
    v_row: tl.int64,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    key_mask: tl.tensor,
    all_queries: tl.int64,
    query_rows: tl.int32,
    key_rows: tl.int32,
    key_rows_at: tl.int64,
    heads: tl.int32,
    heads_at: tl.int64,
    width: tl.int32,
    width_at: tl.int64,
    key_heads: tl.int32,
    key_heads_at: tl.int64,
    key_width: tl.int32,
    back: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    scale_at: tl.int64,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    chunk_slots: tl.int32,
    shares: tl.int32,
    has_sibling: tl.int32,
    PASS: tl.constexpr,
    GROUPED: tl.constexpr,
    ALIGN: tl.constexpr,
    SCALED: tl.constexpr,
    DROPOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Finds a program's sequence, head and chunk, and runs one pass on its share of the blocks."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    program = tl.program_id(0)
    share, slot = program % shares, program // shares % chunk_slots
    number = (program // shares // chunk_slots).to(tl.int64)
    all_heads, heads = heads, active(heads, heads_at)
    size = active(width, width_at) // tl.maximum(heads, 1)
    chunks = tl.cdiv(size, CHUNK)
    is_siblings = (has_sibling != 0) & ((size % 8 == 0) if ALIGN == 1 else (size % 8 != 0))
    group = tl.maximum(heads // tl.maximum(active(key_heads, key_heads_at), 1), 1) if GROUPED else 1
    index = slot // tl.maximum(chunks, 1)
    is_idle = (slot >= heads * chunks) | is_siblings
    if GROUPED:  # sizes that do not agree must not lead outside the tensors
        is_idle |= ((index // group + 1) * size > key_width) | (heads % group != 0)
        if PASS == KEY_VALUE_GRADS:  # a group's first head sums over all of them
            is_idle |= index % group != 0
    if is_idle:
        return
    size, width = aligned(size, ALIGN), aligned(width, ALIGN)
    q_batch, q_row = aligned(q_batch, ALIGN), aligned(q_row, ALIGN)
    k_batch, k_row = aligned(k_batch, ALIGN), aligned(k_row, ALIGN)
    v_batch, v_row = aligned(v_batch, ALIGN), aligned(v_row, ALIGN)
    query, queries = _extent(query_offsets, number, query_rows)
    key, keys = _extent(key_offsets, number, active(key_rows, key_rows_at))
    batch = number if query_offsets is None else number * 0
    first_row, first_key, col = batch * query_rows + query, batch * key_rows + key, index * size

    key_col = index // group * size

    inputs = (
        (q + batch * q_batch + query * q_row + col, q_row),
        (k + batch * k_batch + key * k_row + key_col, k_row),
        (v + batch * v_batch + key * v_row + key_col, v_row),
    )
    # Everything but q, k and v is contiguous.
    key_width = aligned(key_width, ALIGN)
    at_query, at_key = first_row * width + col, first_key * key_width + key_col
    MASKED: tl.constexpr = key_mask is not None
    sequence = (queries, keys, first_row, key_mask + first_key if MASKED else 0, back, ahead)
    scale = scalar(scale, scale_at) if SCALED else 1 / tl.sqrt_rn(size.to(tl.float32))
    dropout = mask_key(rate, rate_at, seed, counter_at, index) if DROPOUT else 0
    stats += 2 * index.to(tl.int64) * all_queries + first_row
    head = (size, slot % chunks * CHUNK, scale, stats, all_queries, dropout)
    BIASED: tl.constexpr = bias is not None
    LEARNS_BIAS: tl.constexpr = bias_grad is not None
    added, added_grad = (0, 0, 0, 0), (0, 0, 0, 0)
    if BIASED:
        own = bias + number * bias_sequence + index.to(tl.int64) * bias_head
        added = (own, bias_query, bias_key, bias_reach)
    if LEARNS_BIAS:
        cols = tl.where(bias_reach < 0, key_rows, 2 * bias_reach + 1).to(tl.int64)
        row = tl.where(bias_reach < 0, cols, 0)
        part = (number * all_heads + index) * tl.where(bias_reach < 0, query_rows, 1) * cols
        added_grad = (bias_grad + part, row, 1, bias_reach)
    if PASS != FORWARD:
        means += index.to(tl.int64) * all_queries + first_row

    for start in range(share * BLOCK, keys if PASS == KEY_VALUE_GRADS else queries, shares * BLOCK):
        if PASS == FORWARD:
            forward(
                inputs, (out + at_query, width),
                start, sequence, head, added, BIASED,
                MASKED, DROPOUT, DTYPE, PRECISION, BLOCK, CHUNK,
            )  # fmt: skip
        elif PASS == QUERY_GRAD:
            query_grad(
                inputs, (out + at_query, width), (grad + at_query, width),
                (grads[0] + at_query, width), added_grad, LEARNS_BIAS, means,
                start, sequence, head, added, BIASED,
                MASKED, DROPOUT, DTYPE, PRECISION, BLOCK, CHUNK,
            )  # fmt: skip
        else:
            key_value_grads(
                inputs, (grad + at_query, width),
                (grads[1] + at_key, key_width), (grads[2] + at_key, key_width), means, group,
                start, sequence, head, added, BIASED,
                MASKED, DROPOUT, DTYPE, PRECISION, BLOCK, CHUNK,
            )  # fmt: skip


def _bias_args(bias: Bias | None) -> tuple[Tensor | int | None, ...]:
    if bias is None:
        return None, 0, 0, 0, 0, -1
    values = bias.values
    strides = (step * (size > 1) for size, step in zip(values.shape, values.stride(), strict=True))
    return values, *strides, values.size(3) // 2 if bias.is_relative else -1


def _launch(
    passes: Sequence[int],
    spec: AttentionSpec,
    qkv: Sequence[Tensor],
    *tensors: Tensor | tuple[Tensor, ...] | None,
) -> None:
    q, k, v = map(unit_stride, qkv)
    (batch, query_rows, width), heads, device = q.shape, capacity(spec.heads), q.device
    strides = q.stride()[:2] + k.stride()[:2] + v.stride()[:2]
    may_align = q.element_size() == 2 and math.gcd(width, k.size(2), *strides) % 8 == 0
    if isinstance(spec.heads, int) and isinstance(spec.width, int):
        chunk_slots = heads * ceil_div(width // heads, _CHUNK)
        variants = ["aligned" if may_align and width // heads % 8 == 0 else "any"]
    else:
        chunk_slots = heads + (width - 1) // _CHUNK  # each head ends in at most one partial chunk
        variants = ["aligned", "any"] if may_align else ["any"]
    sequences = batch if spec.query_offsets is None else spec.query_offsets.numel() - 1
    arguments = (
        *(q, k, v, *tensors, *_bias_args(spec.bias), *strides),
        *(spec.query_offsets, spec.key_offsets, spec.key_mask, batch * query_rows, query_rows),
        *size_args(spec.key_length, spec.heads, spec.width, spec.key_heads or spec.heads),
        *(k.size(2), spec.reach_back, spec.reach_ahead),
        *(*scalar_args(1.0 if spec.scale is None else spec.scale), *dropout_args(spec.dropout)),
    )
    for which, variant in product(passes, variants):
        block = table(device)[f"attention {PASSES[which]}, {variant}"]
        # A sequence gets programs for the mean length. Those of a longer one take several blocks.
        rows = batch * (k.shape[1] if which == KEY_VALUE_GRADS.value else query_rows)
        shares = ceil_div(rows, max(sequences, 1) * block.rows)
        attention_kernel(
            sequences * chunk_slots * shares,
            device,
            *(*arguments, chunk_slots, shares, len(variants) - 1),
            PASS=which,
            GROUPED=spec.key_heads is not None,
            ALIGN=8 if variant == "aligned" else 1,
            SCALED=spec.scale is not None,
            DROPOUT=spec.dropout is not None,
            PRECISION=dot_precision(q.dtype),
            BLOCK=block.rows,
            CHUNK=_CHUNK,
            num_warps=block.warps,
            num_stages=block.stages,
        )


def attention_forward(
    spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
) -> None:
    _launch([FORWARD.value], spec, qkv, out, stats, None, None, None, None)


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
    means = stats.new_empty(heads, queries)
    tensors = out.contiguous(), stats.contiguous(), grad.contiguous(), means, tuple(qkv_grads)
    _launch([QUERY_GRAD.value, KEY_VALUE_GRADS.value], spec, qkv, *tensors, bias_grad)
