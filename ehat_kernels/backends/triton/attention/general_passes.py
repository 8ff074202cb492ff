"""Attention's forward and backward passes over one block of rows, with an online softmax."""

import triton
import triton.language as tl

from ..common import load, operand, store
from ..dropout import factors, later_stream
from .common import are_real, span

# The passes share these tuples:
#   a matrix: (pointer to the head's first element in this sequence, row stride)
#   sequence: (queries, keys, first row in the batch, key mask or None, reach back, reach ahead)
#   head:     (size, this program's first channel, scale, statistics, their stride, dropout key)
#   a bias:   (pointer to this head's part, query stride, key stride, a relative one's reach or -1)


@triton.jit
def _tile(matrix: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return matrix[0] + rows[:, None].to(tl.int64) * matrix[1] + cols[None, :]


@triton.jit
def _read(
    matrix: tl.tuple, rows: tl.tensor, real: tl.tensor, cols: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Masked keys read as zeros, since a weight of zero would not cancel a NaN in them."""
    values = tl.load(_tile(matrix, rows, cols), real[:, None] & (cols < size)[None, :], other=0.0)
    return operand(values, matrix[0].dtype.element_ty)


@triton.jit
def _dots(
    a: tl.tuple,
    a_rows: tl.tensor,
    a_real: tl.tensor,
    b: tl.tuple,
    b_rows: tl.tensor,
    b_real: tl.tensor,
    size: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """a @ b.T over all of the head's channels."""
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, CHUNK):
        cols = start + tl.arange(0, CHUNK)
        left, right = _read(a, a_rows, a_real, cols, size), _read(b, b_rows, b_real, cols, size)
        sums = tl.dot(left, tl.trans(right), sums, input_precision=PRECISION)
    return sums


@triton.jit
def _in_reach(sequence: tl.tuple, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    behind = queries + (sequence[1] - sequence[0]) - keys  # the last query stands at the last key
    return (behind <= sequence[4]) & (-behind <= sequence[5])


@triton.jit
def _bias_at(bias: tl.tuple, sequence: tl.tuple, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    pointer, query_stride, key_stride, reach = bias
    ahead = keys - queries - (sequence[1] - sequence[0])
    cols = tl.where(reach < 0, keys, tl.minimum(tl.maximum(ahead, -reach), reach) + reach)
    return pointer + queries.to(tl.int64) * query_stride + cols.to(tl.int64) * key_stride


@triton.jit
def _add_bias_grads(
    bias_grad: tl.tuple,
    sequence: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    grads: tl.tensor,
    real: tl.tensor,
) -> None:
    """Scores at one distance share an entry of a relative bias, and all those beyond its reach
    share its ends. Added one by one, these would queue at one address and pile up rounding."""
    pointer, reach = bias_grad[0], bias_grad[3]
    ahead = keys - queries - (sequence[1] - sequence[0])
    is_far = real & (tl.abs(ahead) >= tl.where(reach < 0, 2**31 - 1, reach))
    at = _bias_at(bias_grad, sequence, queries, keys)
    tl.atomic_add(at, grads, real & ~is_far, sem="relaxed")
    if reach >= 0:
        far_back = tl.sum(tl.where(is_far & (ahead < 0), grads, 0.0))
        far_ahead = tl.sum(tl.where(is_far & (ahead >= 0), grads, 0.0))
        tl.atomic_add(pointer, far_back, sem="relaxed")
        tl.atomic_add(pointer + 2 * reach, far_ahead, sem="relaxed")


@triton.jit
def _scores(
    dots: tl.tensor,
    scale: tl.tensor,
    bias: tl.tuple,
    sequence: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    real_keys: tl.tensor,
    BIASED: tl.constexpr,
) -> tl.tensor:
    visible, scores = real_keys & _in_reach(sequence, queries, keys), dots * scale
    if BIASED:
        scores += load(_bias_at(bias, sequence, queries, keys), visible & (queries < sequence[0]))
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def forward(
    inputs: tl.tuple,
    out: tl.tuple,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    bias: tl.tuple,
    BIASED: tl.constexpr,
    MASKED: tl.constexpr,
    DROPOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    q, k, v = inputs
    query_count, key_count, first_row, _, back, ahead = sequence
    size, channel, scale, stats, stats_stride, dropout = head
    queries, cols = start + tl.arange(0, BLOCK), channel + tl.arange(0, CHUNK)
    real_queries, shift = queries < query_count, key_count - query_count
    first, end = span(start + shift, start + shift + BLOCK, back, ahead, key_count)
    # A finite start keeps -inf - -inf out of rows that have seen no key yet.
    maxima = tl.full((BLOCK,), -3.4e38, tl.float32)
    sums, mixed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, CHUNK), tl.float32)
    for key in range(first, end, BLOCK):
        keys = key + tl.arange(0, BLOCK)
        real_keys = are_real(sequence, keys, end, MASKED)
        scores = _dots(q, queries, real_queries, k, keys, real_keys, size, PRECISION, BLOCK, CHUNK)
        scores = _scores(
            scores,
            scale,
            bias,
            sequence,
            queries[:, None],
            keys[None, :],
            real_keys[None, :],
            BIASED,
        )
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_maxima[:, None]), tl.exp(maxima - new_maxima)
        maxima, sums = new_maxima, sums * shrink + tl.sum(weights, 1)
        if DROPOUT:
            weights *= factors(dropout, first_row + queries[:, None], keys[None, :])
        values = _read(v, keys, real_keys, cols, size)
        mixed *= shrink[:, None]
        mixed = tl.dot(operand(weights, DTYPE), values, mixed, input_precision=PRECISION)
    inverses = tl.where(sums == 0, 0.0, 1 / tl.where(sums == 0, 1.0, sums))
    inside = real_queries[:, None] & (cols < size)[None, :]
    store(_tile(out, queries, cols), mixed * inverses[:, None], inside)
    if channel == 0:
        tl.store(stats + queries, maxima, real_queries)
        tl.store(stats + stats_stride + queries, inverses, real_queries)


@triton.jit
def query_grad(
    inputs: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    q_grad: tl.tuple,
    bias_grad: tl.tuple,
    LEARNS_BIAS: tl.constexpr,
    means: tl.tensor,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    bias: tl.tuple,
    BIASED: tl.constexpr,
    MASKED: tl.constexpr,
    DROPOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Also leaves in `means` each query's weight gradients, averaged under its weights."""
    q, k, v = inputs
    query_count, key_count, first_row, _, back, ahead = sequence
    size, channel, scale, stats, stats_stride, dropout = head
    queries, cols = start + tl.arange(0, BLOCK), channel + tl.arange(0, CHUNK)
    real_queries, shift = queries < query_count, key_count - query_count
    mean = tl.zeros((BLOCK,), tl.float32)
    for chunk in range(0, size, CHUNK):
        channels = chunk + tl.arange(0, CHUNK)
        outs = _read(out, queries, real_queries, channels, size).to(tl.float32)
        mean += tl.sum(outs * _read(grad, queries, real_queries, channels, size).to(tl.float32), 1)

    maxima = load(stats + queries, real_queries)
    inverses = load(stats + stats_stride + queries, real_queries)
    first, end = span(start + shift, start + shift + BLOCK, back, ahead, key_count)
    sums = tl.zeros((BLOCK, CHUNK), tl.float32)
    for key in range(first, end, BLOCK):
        keys = key + tl.arange(0, BLOCK)
        real_keys = are_real(sequence, keys, end, MASKED)
        scores = _dots(q, queries, real_queries, k, keys, real_keys, size, PRECISION, BLOCK, CHUNK)
        scores = _scores(
            scores,
            scale,
            bias,
            sequence,
            queries[:, None],
            keys[None, :],
            real_keys[None, :],
            BIASED,
        )
        weights = tl.exp(scores - maxima[:, None]) * inverses[:, None]
        grads = _dots(
            grad, queries, real_queries, v, keys, real_keys, size, PRECISION, BLOCK, CHUNK
        )
        if DROPOUT:
            grads *= factors(dropout, first_row + queries[:, None], keys[None, :])
        if end - first <= BLOCK:  # free of the output's rounding, which few keys cannot average out
            mean = tl.sum(weights * grads, 1)
        grads = weights * (grads - mean[:, None])
        if LEARNS_BIAS:
            real = real_queries[:, None] & real_keys[None, :]
            if channel == 0:
                _add_bias_grads(bias_grad, sequence, queries[:, None], keys[None, :], grads, real)
        grads = operand(grads, DTYPE)
        sums = tl.dot(grads, _read(k, keys, real_keys, cols, size), sums, input_precision=PRECISION)
    if channel == 0:
        tl.store(means + queries, mean, real_queries)
    store(
        _tile(q_grad, queries, cols), sums * scale, real_queries[:, None] & (cols < size)[None, :]
    )


@triton.jit
def key_value_grads(
    inputs: tl.tuple,
    first_grad: tl.tuple,
    k_grad: tl.tuple,
    v_grad: tl.tuple,
    first_means: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    sequence: tl.tuple,
    head: tl.tuple,
    bias: tl.tuple,
    BIASED: tl.constexpr,
    MASKED: tl.constexpr,
    DROPOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Sums over the `group` of heads that begins with this one.

    It computes its scores as [key][query]: on Hopper, some Triton versions miscompile a dot whose
    operand is another dot's transposed result."""
    k, v = inputs[1], inputs[2]
    query_count, key_count, first_row, _, back, ahead = sequence
    size, channel, scale, stats_stride = head[0], head[1], head[2], head[4]
    keys, cols = start + tl.arange(0, BLOCK), channel + tl.arange(0, CHUNK)
    shift = key_count - query_count
    real_keys = are_real(sequence, keys, key_count, MASKED) & (shift - keys <= back)
    first, end = span(start - shift, start - shift + BLOCK, ahead, back, query_count)
    k_sums, v_sums = tl.zeros((BLOCK, CHUNK), tl.float32), tl.zeros((BLOCK, CHUNK), tl.float32)
    for member in range(group):
        q, grad = (
            (inputs[0][0] + member * size, inputs[0][1]),
            (first_grad[0] + member * size, first_grad[1]),
        )
        stats, means = head[3] + 2 * member * stats_stride, first_means + member * stats_stride
        dropout = later_stream(head[5], member) if DROPOUT else 0
        for query in range(first, end, BLOCK):
            queries = query + tl.arange(0, BLOCK)
            real_queries = queries < end
            scores = _dots(
                k, keys, real_keys, q, queries, real_queries, size, PRECISION, BLOCK, CHUNK
            )
            scores = _scores(
                scores,
                scale,
                bias,
                sequence,
                queries[None, :],
                keys[:, None],
                real_keys[:, None],
                BIASED,
            )
            weights = tl.exp(scores - load(stats + queries, real_queries)[None, :])
            weights *= load(stats + stats_stride + queries, real_queries)[None, :]
            grads = _dots(
                v, keys, real_keys, grad, queries, real_queries, size, PRECISION, BLOCK, CHUNK
            )
            kept = weights
            if DROPOUT:
                mask = factors(dropout, first_row + queries[None, :], keys[:, None])
                kept, grads = weights * mask, grads * mask
            grads = weights * (grads - load(means + queries, real_queries)[None, :])
            out_grads = _read(grad, queries, real_queries, cols, size)
            v_sums = tl.dot(operand(kept, DTYPE), out_grads, v_sums, input_precision=PRECISION)
            q_values = _read(q, queries, real_queries, cols, size)
            k_sums = tl.dot(operand(grads, DTYPE), q_values, k_sums, input_precision=PRECISION)
    inside = (keys < key_count)[:, None] & (cols < size)[None, :]
    store(_tile(k_grad, keys, cols), k_sums * scale, inside)
    store(_tile(v_grad, keys, cols), v_sums, inside)
