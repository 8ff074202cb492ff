"""A gated FFN's product, as in SwiGLU. Backward recomputes it, so only its factors are kept."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..interface import GateSpec
from .common import active, aligned, load, store
from .launch import Kernel, alignment, ceil_div, size_args
from .matmul.main_loop import activate

_BLOCK = 1024


@Kernel
def gate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    product: tl.tensor,
    grad: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    ACTIVATION: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(n, BLOCK)
    row, cols = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if row >= active(m, m_at):
        return
    at = row.to(tl.int64) * aligned(n, ALIGN) + cols
    inside = cols < aligned(active(n, n_at), ALIGN)
    opened, slopes = activate(load(gate + at, inside), ACTIVATION)
    ups = load(up + at, inside)
    store(product + at, opened * ups, inside)
    if grad is not None:
        grads = load(grad + at, inside)
        store(gate_grad + at, grads * ups * slopes, inside)
        store(up_grad + at, grads * opened, inside)


def gate(
    spec: GateSpec, gate: Tensor, up: Tensor, product: Tensor, grads: Sequence[Tensor]
) -> None:
    gate_kernel(
        gate.size(0) * ceil_div(gate.size(1), _BLOCK),
        gate.device,
        *(gate, up, product, *(grads or (None,) * 3), *size_args(spec.rows, spec.width)),
        ACTIVATION=spec.activation,
        ALIGN=alignment(spec.width),
        BLOCK=_BLOCK,
    )
