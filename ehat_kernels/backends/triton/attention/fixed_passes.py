"""Attention's three passes over one block of rows, for a fixed head size.

The block is loaded once. Each pass then has two pipelined loops, over the interior tiles and over
the edge tiles, which `tl.static_range` makes from one body.
"""

import triton
import triton.language as tl

from ..common import load, operand
from ..dropout import factors, later_stream
from ..launch import INTERPRETED
from .common import are_real
from .fixed_tiles import (
    plan_walk,
    queries_in_reach,
    read,
    real_columns,
    real_keys,
    tile_count,
    tile_start,
    visible_keys,
    write,
)

# The head is (scale, statistics, their stride, dropout key).

_LOG2_E = tl.constexpr(1.4426950408889634)
_EMULATE_FMA = tl.constexpr(INTERPRETED)  # the interpreter rounds the product


@triton.jit
def _offsets(maxima: tl.tensor) -> tl.tensor:
    """The rows' largest scores, negated and in base 2. Their rounding cancels in the softmax if it
    is the same everywhere, and a plain product could be fused into a later sum unrounded."""
    return tl.fma(maxima, -_LOG2_E, 0.0)


@triton.jit
def _exponents(dots: tl.tensor, scale: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The scores in base 2, plus `offsets`, in one instruction each."""
    if _EMULATE_FMA:
        exponents = (dots.to(tl.float64) * (scale * _LOG2_E) + offsets).to(tl.float32)
    else:
        exponents = tl.fma(dots, scale * _LOG2_E, offsets)
    return exponents


@triton.jit
def forward(
    inputs: tl.tuple,
    out: tl.tuple,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    query_count, key_count, first_row, key_mask, back, ahead = sequence
    scale, stats, stats_stride, dropout = head
    queries = start + tl.arange(0, ROWS)
    real_queries, position = queries < query_count, start + (key_count - query_count)
    q = read(inputs[0], start, real_queries)
    # Under a positive scale the largest dot gives the largest score, and -inf stays -inf.
    q, scale = tl.where(scale < 0, -q, q), tl.maximum(tl.abs(scale), 1e-30)
    walk = plan_walk(position, back, ahead, key_count, key_mask, MASKED, ROWS, STEP)
    # A start that is finite in base 2 too keeps inf - inf out of rows that have seen no key yet.
    maxima = tl.full((ROWS,), -2e38, tl.float32)
    offsets = _offsets(maxima)
    sums, mixed = tl.zeros((ROWS,), tl.float32), tl.zeros(q.shape, tl.float32)
    for EDGE in tl.static_range(2):
        for tile in tl.range(tile_count(walk, EDGE, STEP), num_stages=STAGES):
            key = tile_start(walk, tile, EDGE, STEP)
            real = real_keys(sequence, walk, key, EDGE, MASKED, STEP)
            dots = tl.dot(q, tl.trans(read(inputs[1], key, real)))
            if EDGE:
                visible = visible_keys(sequence, queries, key, real, MASKED, WINDOWED)
                dots = tl.where(visible, dots, float("-inf"))
            maxima = tl.maximum(maxima, tl.max(dots, 1) * scale)
            new_offsets = _offsets(maxima)
            weights = tl.exp2(_exponents(dots, scale, new_offsets[:, None]))
            shrink = tl.exp2(new_offsets - offsets)
            offsets, sums = new_offsets, sums * shrink + tl.sum(weights, 1)
            if DROPOUT:
                keys = key + tl.arange(0, STEP)
                weights *= factors(dropout, first_row + queries[:, None], keys[None, :])
            v = read(inputs[2], key, real)
            mixed = tl.dot(operand(weights, DTYPE), v, mixed * shrink[:, None])
    inverses = tl.where(sums == 0, 0.0, 1 / tl.where(sums == 0, 1.0, sums))
    write(out, start, real_queries, mixed * inverses[:, None])
    tl.store(stats + queries, maxima, real_queries)
    tl.store(stats + stats_stride + queries, inverses, real_queries)


@triton.jit
def _weights_and_grads(
    inputs: tl.tuple,
    block: tl.tuple,
    key: tl.tensor,
    walk: tl.tuple,
    sequence: tl.tuple,
    head: tl.tuple,
    EDGE: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
    DROPOUT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """A tile's keys, its weights before the softmax's division, and the weights' gradients."""
    queries, q, out_grads, offsets = block
    real = real_keys(sequence, walk, key, EDGE, MASKED, STEP)
    if EDGE:
        visible = visible_keys(sequence, queries, key, real, MASKED, WINDOWED)
    k = read(inputs[1], key, real)
    weights = tl.exp2(_exponents(tl.dot(q, tl.trans(k)), head[0], offsets[:, None]))
    if EDGE:
        weights = tl.where(visible, weights, 0.0)
    grads = tl.dot(out_grads, tl.trans(read(inputs[2], key, real)))
    if DROPOUT:
        keys = key + tl.arange(0, STEP)
        grads *= factors(head[3], sequence[2] + queries[:, None], keys[None, :])
    return k, weights, grads


@triton.jit
def _pairs(summaries: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    within = 2 * tl.arange(0, ROWS)[:, None] + tl.arange(0, 2)[None, :]
    return summaries + 2 * tl.cast(first, tl.int64) + within


@triton.jit
def query_grad(
    inputs: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    q_grad: tl.tuple,
    summaries: tl.tensor,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Also leaves two numbers in `summaries` for each query, which the next pass copies as one
    tile: its offset, and its weights' gradients averaged under the weights.

    In bf16 that offset includes the softmax's division. Rounding it then costs as much as rounding
    a score to fp32, which fp16 would show where scores are in the tens of thousands."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    query_count, key_count, _, key_mask, back, ahead = sequence
    scale, stats, stats_stride = head[0], head[1], head[2]
    queries = start + tl.arange(0, ROWS)
    real_queries, position = queries < query_count, start + (key_count - query_count)
    q, out_grads = read(inputs[0], start, real_queries), read(grad, start, real_queries)
    maxima = load(stats + queries, real_queries)
    inverses = load(stats + stats_stride + queries, real_queries)
    offsets = _offsets(tl.where(inverses == 0, float("inf"), maxima))  # no keys, no weights
    block = (queries, q, out_grads, offsets)
    walk = plan_walk(position, back, ahead, key_count, key_mask, MASKED, ROWS, STEP)
    if walk[1] - walk[0] <= STEP:
        # One tile gives a mean free of the output's rounding, which few keys cannot average out.
        k, weights, grads = _weights_and_grads(
            inputs, block, walk[0], walk, sequence, head, True, MASKED, WINDOWED, DROPOUT, STEP
        )
        means = tl.sum(weights * grads, 1) * inverses
        sums = tl.dot(operand(weights * (grads - means[:, None]), DTYPE), k)
    else:
        means = tl.sum(read(out, start, real_queries).to(tl.float32) * out_grads.to(tl.float32), 1)
        sums = tl.zeros(q.shape, tl.float32)
        for EDGE in tl.static_range(2):
            for tile in tl.range(tile_count(walk, EDGE, STEP), num_stages=STAGES):
                key = tile_start(walk, tile, EDGE, STEP)
                k, weights, grads = _weights_and_grads(
                    inputs, block, key, walk, sequence, head, EDGE, MASKED, WINDOWED, DROPOUT, STEP
                )
                sums = tl.dot(operand(weights * (grads - means[:, None]), DTYPE), k, sums)
    write(q_grad, start, real_queries, sums * (inverses * scale)[:, None])
    if tl.bfloat16 == DTYPE:
        offsets += tl.log2(tl.where(inverses == 0, 1.0, inverses))
    tl.store(_pairs(summaries, start, ROWS), tl.join(offsets, means), real_queries[:, None])


@triton.jit
def key_value_grads(
    inputs: tl.tuple,
    first_grad: tl.tuple,
    k_grad: tl.tuple,
    v_grad: tl.tuple,
    first_summaries: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    SIZE: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOWED: tl.constexpr,
    DROPOUT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sums over the `group` of query heads that share these keys.

    Its scores are [key][query], as in the general kernel. A masked key then spoils only its row of
    the sums, so the key mask stays out of the loops. Queries after the last read as zeros, and
    add nothing."""
    DTYPE: tl.constexpr = k_grad[0].dtype.element_ty
    query_count, key_count, first_row, _, back, ahead = sequence
    scale, stats_stride, first_q = head[0], head[2], inputs[0]
    keys, shift = start + tl.arange(0, ROWS), key_count - query_count
    are_seen = are_real(sequence, keys, key_count, MASKED) & (shift - keys <= back)
    k, v = read(inputs[1], start, are_seen), read(inputs[2], start, are_seen)
    walk = plan_walk(start - shift, ahead, back, query_count, 0, False, ROWS, STEP)
    k_sums, v_sums = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for member in tl.range(group, disable_licm=True):
        member_q = (first_q[0] + member * SIZE, first_q[1], first_q[2])
        grad = (first_grad[0] + member * SIZE, first_grad[1], first_grad[2])
        inverses = head[1] + (2 * member + 1) * stats_stride
        summaries = first_summaries + 2 * member * stats_stride
        dropout = later_stream(head[3], member) if DROPOUT else 0
        for EDGE in tl.static_range(2):
            for tile in tl.range(tile_count(walk, EDGE, STEP), num_stages=STAGES):
                query = tile_start(walk, tile, EDGE, STEP)
                queries, real = query + tl.arange(0, STEP), real_columns(walk, query, EDGE, STEP)
                q, out_grads = read(member_q, query, real), read(grad, query, real)
                offsets, means = load(_pairs(summaries, query, STEP), real[:, None]).split()
                exponents = _exponents(tl.dot(k, tl.trans(q)), scale, offsets[None, :])
                if EDGE:
                    in_reach = queries_in_reach(sequence, keys, query, WINDOWED, STEP)
                    exponents = tl.where(in_reach, exponents, float("-inf"))
                weights = tl.exp2(exponents)
                if tl.bfloat16 != DTYPE:
                    weights *= load(inverses + queries, real)[None, :]
                kept, grads = weights, tl.dot(v, tl.trans(out_grads))
                if DROPOUT:
                    mask = factors(dropout, first_row + queries[None, :], keys[:, None])
                    kept, grads = weights * mask, grads * mask
                v_sums = tl.dot(operand(kept, DTYPE), out_grads, v_sums)
                k_sums = tl.dot(operand(weights * (grads - means[None, :]), DTYPE), q, k_sums)
    write(k_grad, start, keys < key_count, tl.where(are_seen[:, None], k_sums * scale, 0.0))
    write(v_grad, start, keys < key_count, tl.where(are_seen[:, None], v_sums, 0.0))
