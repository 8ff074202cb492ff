"""The attention kernel for a head size that is known at compile time.

A program takes blocks of one head's queries, or of one key head's keys. The head counts may be
device data. It serves 16-bit tensors whose strides 8 divides, and takes no bias.
"""

import triton.language as tl

from ..common import active, aligned, scalar
from ..dropout import mask_key
from ..launch import Kernel
from .common import FORWARD, KEY_VALUE_GRADS, QUERY_GRAD, extent
from .fixed_passes import forward, key_value_grads, query_grad

STRIDE_LIMIT = 2**23  # offsets within a tile are 32-bit, for up to 256 rows


@Kernel
def fixed_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    grad: tl.tensor,
    summaries: tl.tensor,
    grads: tl.tuple,
    q_batch: tl.int64,
    q_row: tl.int32,
    k_batch: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_row: tl.int32,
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
    shares: tl.int32,
    PASS: tl.constexpr,
    DROPOUT: tl.constexpr,
    WINDOWED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Finds a program's sequence and head, and runs one pass on its share of the blocks."""
    OVER_KEYS: tl.constexpr = PASS == KEY_VALUE_GRADS
    program, slots = tl.program_id(0), key_heads if OVER_KEYS else heads
    share, slot = program % shares, program // shares % slots
    number = (program // shares // slots).to(tl.int64)
    heads, key_heads = active(heads, heads_at), active(key_heads, key_heads_at)
    group = heads // tl.maximum(key_heads, 1)
    index = slot * group if OVER_KEYS else slot
    # Counts that do not agree must not lead outside the tensors.
    if (group * key_heads != heads) | (slot >= (key_heads if OVER_KEYS else heads)):
        return
    query, queries = extent(query_offsets, number, query_rows)
    key, keys = extent(key_offsets, number, active(key_rows, key_rows_at))
    batch = number if query_offsets is None else number * 0
    first_row, first_key = batch * query_rows + query, batch * key_rows + key

    cols = tl.arange(0, PADDED)[None, :]
    channels = (cols, cols < SIZE)
    col, key_col = index * SIZE, (slot if OVER_KEYS else slot // group) * SIZE
    q_row, k_row, v_row = aligned(q_row, 8), aligned(k_row, 8), aligned(v_row, 8)
    inputs = (
        (q + batch * aligned(q_batch, 8) + query * q_row + col, q_row, channels),
        (k + batch * aligned(k_batch, 8) + key * k_row + key_col, k_row, channels),
        (v + batch * aligned(v_batch, 8) + key * v_row + key_col, v_row, channels),
    )
    # Everything but q, k and v is contiguous.
    width, key_width = aligned(width, 8), aligned(key_width, 8)
    at_query, at_key = first_row * width + col, first_key * key_width + key_col
    MASKED: tl.constexpr = key_mask is not None
    sequence = (queries, keys, first_row, key_mask + first_key if MASKED else 0, back, ahead)
    dropout = mask_key(rate, rate_at, seed, counter_at, index) if DROPOUT else 0
    stats += 2 * index.to(tl.int64) * all_queries + first_row
    head = (scalar(scale, scale_at), stats, all_queries, dropout)
    if PASS != FORWARD:
        summaries += 2 * (index.to(tl.int64) * all_queries + first_row)
    if not OVER_KEYS:  # under a causal mask the last queries take longest, so they start first
        share = shares - 1 - share

    # Whatever is hoisted out of this loop takes registers from the inner ones.
    end = keys if OVER_KEYS else queries
    for start in tl.range(share * ROWS, end, shares * ROWS, disable_licm=True):
        if PASS == FORWARD:
            forward(
                inputs, (out + at_query, width, channels), start, sequence, head,
                MASKED, WINDOWED, DROPOUT, ROWS, STEP, STAGES,
            )  # fmt: skip
        elif PASS == QUERY_GRAD:
            query_grad(
                inputs, (out + at_query, width, channels), (grad + at_query, width, channels),
                (grads[0] + at_query, width, channels), summaries, start, sequence, head,
                MASKED, WINDOWED, DROPOUT, ROWS, STEP, STAGES,
            )  # fmt: skip
        else:
            key_value_grads(
                inputs, (grad + at_query, width, channels),
                (grads[1] + at_key, key_width, channels), (grads[2] + at_key, key_width, channels),
                summaries, group, start, sequence, head,
                SIZE, MASKED, WINDOWED, DROPOUT, ROWS, STEP, STAGES,
            )  # fmt: skip
