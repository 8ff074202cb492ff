"""A small recorded layer, which reaches the residual's kernel and, when it recurs, a tape."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .. import plans
from ..offsets import Offsets
from ..plans.taped import WARM_UP_CALLS
from .compare import compare

_ROWS, _WIDTH, _INNER = 21, 44, 32


class _Operands(NamedTuple):
    norm: plans.Norm
    weights: list[Tensor]
    offsets: Offsets
    rows: int = _ROWS
    width: int = _WIDTH
    inner: int = _INNER
    heads: int = 1
    rate: float = 0.1


def _sublayer(steps: plans.Steps, x: Tensor, operands: _Operands) -> Tensor:
    norm, weights, offsets, rows, width, inner, heads, rate = operands
    normed = steps.norm(x, norm, rows=rows, width=width)
    q, k, v = steps.linear(
        normed, weights[:3], [None] * 3, rows=rows, in_features=width, out_features=inner
    )
    keys, options = plans.Keys(k, v, None, offsets), plans.AttentionOptions(causal=True)
    mixed = steps.attention(
        q, keys, options=options, rows=rows, offsets=offsets, width=inner, heads=heads
    )
    (change,) = steps.linear(
        mixed, weights[3:], [None], rows=rows, in_features=inner, out_features=width
    )
    return steps.add(x, change, rows=rows, width=width, rate=rate)


def check_recorded_layer(backend: str, randn: Callable[..., Tensor]) -> None:
    def op(x: Tensor, gain: Tensor, stacked: Tensor) -> Tensor:
        norm, offsets = plans.Norm(gain, None, 1e-6, is_rms=True), Offsets([16, 5], x.device)
        return plans.run(_sublayer, x, _Operands(norm, [*stacked.unbind()], offsets))

    inputs = {"x": randn(_ROWS, _WIDTH), "gain": randn(48), "stacked": randn(4, 48, 48, scale=0.1)}
    for _ in range(WARM_UP_CALLS):
        compare(op, inputs, backend)
