"""A residual connection with its dropout. Without the residual it drops out, or only casts."""

import triton.language as tl
from torch import Tensor

from ..interface import AddSpec
from .common import active, aligned, load, store
from .dropout import factors, mask_key
from .launch import Kernel, alignment, ceil_div, dropout_args, size_args

_BLOCK = 1024


@Kernel
def add_kernel(
    x: tl.tensor,
    change: tl.tensor,
    out: tl.tensor,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    DROPOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(n, BLOCK)
    row, cols = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if row >= active(m, m_at):
        return
    at = row.to(tl.int64) * aligned(n, ALIGN) + cols
    inside = cols < aligned(active(n, n_at), ALIGN)
    values = load(change + at, inside)
    if DROPOUT:
        values *= factors(mask_key(rate, rate_at, seed, counter_at, 0), row, cols)
    if x is not None:
        values += load(x + at, inside)
    store(out + at, values, inside)


def add(spec: AddSpec, x: Tensor | None, change: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    add_kernel(
        rows * ceil_div(width, _BLOCK),
        out.device,
        *(None if x is None else x.contiguous(), change.contiguous(), out),
        *size_args(spec.rows, spec.width),
        *dropout_args(spec.dropout),
        DROPOUT=spec.dropout is not None,
        ALIGN=alignment(spec.width),
        BLOCK=_BLOCK,
    )
