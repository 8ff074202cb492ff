"""`Backbone.embed` as a launch plan, for BERT's kind: two or three lookups, summed and normed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ehat_kernels as ek
from ehat_kernels import plans

from .hooks import is_plain
from .parts import parameter
from .sizes import Rate, SizeLike, Sizes
from .sublayers import drops


class _Lookup(NamedTuple):
    table: Tensor
    ids: Tensor
    padding_id: int | None


class _Operands(NamedTuple):
    rows: SizeLike
    width: SizeLike
    rate: Rate
    norm: plans.Norm
    tokens: _Lookup
    positions: _Lookup
    types: _Lookup | None = None


def embed_planned(
    lookups: dict[str, tuple[nn.Module, Tensor]], norm: Any, sizes: Sizes, rows: SizeLike
) -> Tensor | None:
    """Embeds from each role's table and packed ids. It is None if the modules must be called."""
    if torch.compiler.is_compiling() or not is_plain(norm, ek.SlicedLayerNorm):
        return None
    tables = {}
    for role, (table, ids) in lookups.items():
        if not is_plain(table, ek.SlicedEmbedding):
            return None
        tables[role] = _Lookup(parameter(table, "weight"), ids, table.padding_idx)  # type: ignore[arg-type]
    parameters = plans.Norm(parameter(norm, "weight"), parameter(norm, "bias"), norm.eps)
    operands = _Operands(rows, sizes.hidden_size, sizes.embedding_dropout, parameters, **tables)
    weight, ids, _ = operands.tokens
    if not torch.is_grad_enabled() and (kernels := plans.kernels_for(weight, len(ids))):
        chain = plans.Chain.of(kernels, [plans.bind(_embed, operands)])
        if chain and (out := chain(weight)) is not None:
            return out
    return plans.run_in_python(_embed, weight, operands)


def _embed(steps: plans.Steps, token_table: Tensor, operands: _Operands) -> Tensor:
    rows, width, rate = operands[:3]

    def look_up(table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
        return steps.take(table, ids, rows=rows, width=width, padding_id=padding_id)

    x = look_up(token_table, *operands.tokens[1:])
    if operands.types:
        x = steps.add(x, look_up(*operands.types), rows=rows, width=width)
    x = steps.norm(x, operands.norm, rows=rows, width=width, residual=look_up(*operands.positions))
    return steps.add(None, x, rows=rows, width=width, rate=rate) if drops(rate) else x
