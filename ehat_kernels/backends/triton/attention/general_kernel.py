"""The attention kernel for any head size.

A program owns a block of rows and one fixed-size chunk of one head's channels, and loops over all
of the head's chunks for the scores. Wide heads so repeat that product, but one compiled kernel
serves every head size, and none outgrows shared memory.

16-bit heads whose size 8 divides have a second variant, with vector loads and larger blocks. Where
the size is device data both are launched, and the one that does not apply returns at once.
"""

import triton.language as tl

from ..common import active, aligned, scalar
from ..dropout import mask_key
from ..launch import Kernel
from .common import FORWARD, KEY_VALUE_GRADS, QUERY_GRAD, extent
from .general_passes import forward, key_value_grads, query_grad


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
    key_heads: tl.int32,
    key_heads_at: tl.int64,
    width: tl.int32,
    key_width: tl.int32,
    back: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    scale_at: tl.int64,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    bias_grad: tl.tensor,
    bias: tl.tensor,
    bias_sequence: tl.int64,
    bias_head: tl.int64,
    bias_query: tl.int64,
    bias_key: tl.int64,
    bias_reach: tl.int32,
    width_at: tl.int64,
    has_sibling: tl.int32,
    chunk_slots: tl.int32,
    shares: tl.int32,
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
    query, queries = extent(query_offsets, number, query_rows)
    key, keys = extent(key_offsets, number, active(key_rows, key_rows_at))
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
        part = bias + number * bias_sequence + index.to(tl.int64) * bias_head
        added = (part, bias_query, bias_key, bias_reach)
    if LEARNS_BIAS:
        cols = tl.where(bias_reach < 0, key_rows, 2 * bias_reach + 1).to(tl.int64)
        row = tl.where(bias_reach < 0, cols, 0)
        skipped = (number * all_heads + index) * tl.where(bias_reach < 0, query_rows, 1) * cols
        added_grad = (bias_grad + skipped, row, 1, bias_reach)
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
