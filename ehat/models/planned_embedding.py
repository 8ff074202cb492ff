"""`Body.embed` as a launch plan, for BERT's kind: two or three lookups, their sum and a norm."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import ehat_kernels as ek
from ehat_kernels import plans

from .additions import is_plain
from .parts import parameter
from .sizes import Sizes
from .sublayers import drops


class _Lookup(NamedTuple):
    table: Tensor
    ids: Tensor


class _Operands(NamedTuple):
    rows: int
    width: int
    norm: plans.Norm
    words: _Lookup
    positions: _Lookup
    types: _Lookup | None = None


def embed_planned(
    lookups: dict[str, tuple[nn.Module, Tensor]], norm: nn.Module, sizes: Sizes
) -> Tensor | None:
    """From each role's table and packed ids. None if the modules must be called."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not isinstance(sizes.hidden_size, int) or drops(sizes.embedding_dropout):
        return None
    tables = {}
    for role, (table, ids) in lookups.items():
        if not is_plain(table, ek.SlicedEmbedding):
            return None
        tables[role] = _Lookup(parameter(table, "weight"), ids)
    words, rows = tables["words"].table, tables["words"].ids.numel()
    if not is_plain(norm, ek.SlicedLayerNorm) or not (kernels := plans.kernels_for(words, rows)):
        return None
    parameters = plans.Norm(parameter(norm, "weight"), parameter(norm, "bias"), norm.eps)  # type: ignore[arg-type]
    operands = _Operands(rows, sizes.hidden_size, parameters, **tables)
    return plans.Chain(kernels, [plans.bind(_embed, operands)])(words)


def _embed(steps: plans.Steps, words: Tensor, operands: _Operands) -> Tensor:
    rows, width = operands.rows, operands.width
    x = steps.take(words, operands.words.ids, rows=rows, width=width)
    if operands.types:
        types = steps.take(*operands.types, rows=rows, width=width)
        x = steps.add(x, types, rows=rows, width=width)
    positions = steps.take(*operands.positions, rows=rows, width=width)
    return steps.norm(x, operands.norm, rows=rows, width=width, residual=positions)
