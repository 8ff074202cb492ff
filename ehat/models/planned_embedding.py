"""`Body.embed` as a launch plan, for BERT's kind: two or three lookups, their sum and a norm."""

from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

import ehat_kernels as ek
from ehat_kernels import plans

from .additions import is_plain
from .parts import parameter
from .sizes import Sizes
from .sublayers import drops

_Bound = dict[str, Any]


def embed_planned(
    lookups: dict[str, tuple[nn.Module, Tensor]], norm: nn.Module, sizes: Sizes
) -> Tensor | None:
    """From each role's table and packed ids. None if the modules must be called."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not isinstance(sizes.hidden_size, int) or drops(sizes.embedding_dropout):
        return None
    bound: _Bound = {"width": sizes.hidden_size}
    for role, (table, ids) in lookups.items():
        if not is_plain(table, ek.SlicedEmbedding):
            return None
        bound[role], bound[f"{role} ids"] = parameter(table, "weight"), ids
    if not is_plain(norm, ek.SlicedLayerNorm):
        return None
    if not (kernels := plans.kernels_for(bound["words"], bound["words ids"].numel())):
        return None
    bound["gain"], bound["bias"] = parameter(norm, "weight"), parameter(norm, "bias")
    return plans.Chain(kernels, [(_recorded("types" in lookups, norm.eps), bound)])(bound["words"])


@cache
def _recorded(has_types: bool, eps: float) -> plans.Plan[_Bound]:
    plan = plans.Plan[_Bound]()

    def looked_up(role: str) -> int:
        table = plans.INPUT if role == "words" else itemgetter(role)
        return plan.step("take", table, itemgetter(f"{role} ids"), sizes=[itemgetter("width")])

    x = looked_up("words")
    x = plan.step("add", x, looked_up("types")) if has_types else x
    plan.step("norm", x, looked_up("positions"), itemgetter("gain"), itemgetter("bias"), eps=eps)
    return plan
