"""Rotary position embeddings (RoPE). Their gradient is the same rotation, backwards."""

import triton.language as tl
from torch import Tensor

from ..interface import RotarySpec
from .common import active, aligned, load, store
from .launch import Kernel, alignment, ceil_div, size_args

_PAIRS = 512  # of channels, for each program


@Kernel
def rotary_kernel(
    x: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    half: tl.int32,
    sign: tl.float32,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks, half = tl.cdiv(n // 2, BLOCK), aligned(half, ALIGN)
    row, pairs = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if row >= active(m, m_at):
        return
    inside = pairs < active(n, n_at) // (2 * half) * half
    at = row.to(tl.int64) * aligned(n, ALIGN) + pairs // half * 2 * half + pairs % half
    cos_sin += row.to(tl.int64) * 2 * half + pairs % half
    cos, sin = load(cos_sin, inside), load(cos_sin + half, inside) * sign
    a, b = load(x + at, inside), load(x + at + half, inside)
    store(out + at, a * cos - b * sin, inside)
    store(out + at + half, b * cos + a * sin, inside)


def rotary(spec: RotarySpec, x: Tensor, cos_sin: Tensor, out: Tensor) -> None:
    (rows, width), half = x.shape, cos_sin.size(1) // 2
    rotary_kernel(
        rows * ceil_div(width // 2, _PAIRS),
        x.device,
        *(x.contiguous(), cos_sin.contiguous(), out, half, -1.0 if spec.backwards else 1.0),
        *size_args(spec.rows, spec.width),
        ALIGN=alignment(half, width),
        BLOCK=_PAIRS,
    )
