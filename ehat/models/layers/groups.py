"""Fewer query heads in each group. That is the one cut which leaves no leading block."""

import torch

from .parts import Projection, Weights
from .sizes import SizeLike


def regrouped(
    weights: Weights, heads: SizeLike, size: SizeLike, whole_size: int, head_size: int
) -> Weights:
    """An attention's weights, with copies of the query and output projections in which the first
    `size` heads of each group lie together. Where groups are always whole, nothing is copied."""
    if (size if isinstance(size, int) else size.multiple) == whole_size:
        return weights
    query, key, value, out = weights.projections
    count = heads if isinstance(heads, int) else heads.capacity
    places = torch.arange(count, device=query.weight.device)
    used, each = (x if isinstance(x, int) else x.value for x in (heads, size))
    kept = (places // each * whole_size + places % each) * (places < used)

    def taken(x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.unflatten(dim, (-1, head_size)).index_select(dim, kept).flatten(dim, dim + 1)

    query = Projection(taken(query.weight, 0), None if query.bias is None else taken(query.bias, 0))
    out = out._replace(weight=taken(out.weight, 1))
    return weights.with_projections([query, key, value, out])
