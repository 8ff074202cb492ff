"""DeBERTa's attention, in which queries and keys also meet a vector for their distance."""

from collections.abc import Sequence

from torch import Tensor

import ehat_kernels as ek
from ehat_kernels import plans

from .packing import Distances
from .sizes import LayerSizes, SizeLike


def masked(x: Tensor, rows: SizeLike | None, width: SizeLike) -> Tensor:
    """Zeros beyond sizes that are device data, where values and gradients are undefined."""
    used = plans.in_use(rows, width, x.device)
    return x if used is None else x.where(used, 0)


def spread(x: Tensor, distances: Distances, width: SizeLike) -> Tensor:
    """Packed rows as [batch, length, width], with zeros for padding."""
    x, shape = masked(x, distances.rows, width), distances.real.shape
    return x.new_zeros(shape.numel(), x.size(1)).index_copy(0, distances.places, x).view(*shape, -1)


def gathered(padded: Tensor, distances: Distances, width: SizeLike) -> Tensor:
    return masked(padded.flatten(0, 1).index_select(0, distances.places), distances.rows, width)


def disentangled_attention(
    qkv: Sequence[Tensor], by_distance: Sequence[Tensor], distances: Distances, size: LayerSizes
) -> Tensor:
    """Attends with the two position terms as a bias, which needs the batch padded again.
    `by_distance` has a query and a key for each row of the distances' table."""
    width, head_size, scale = size.attention_width, size.head_size, (3 * size.head_size) ** -0.5
    q, k, v = (spread(x, distances, width) for x in qkv)
    table_q, table_k = (
        (masked(x, None, width) * scale).unflatten(1, (-1, head_size)).transpose(0, 1)
        for x in by_distance
    )
    # With the heads first, each takes one product for the whole batch.
    queries, keys = (x.flatten(0, 1).unflatten(1, (-1, head_size)).transpose(0, 1) for x in (q, k))
    shape = len(queries), *distances.real.shape, -1
    buckets = distances.buckets.expand(shape)
    to_distances = (queries @ table_k.mT).view(shape).gather(3, buckets)
    from_distances = (keys @ table_q.mT).view(shape).gather(3, buckets.mT).mT
    out = ek.attention(
        q,
        k,
        v,
        size.num_heads,
        width=width,
        key_mask=distances.real,
        scale=scale,
        dropout=size.attention_dropout,
        bias=(to_distances + from_distances).transpose(0, 1),
    )
    return gathered(out, distances, width)
