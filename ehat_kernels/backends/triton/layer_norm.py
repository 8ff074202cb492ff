"""LayerNorm and RMSNorm, with dropout and the residual. A program holds a row in registers."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import NormSpec
from .common import active, aligned, load, store
from .dropout import factors, mask_key
from .launch import Kernel, alignment, ceil_div, dropout_args, size_args

_MAX_PARTS = 256  # of a parameter's gradient, each summed by one program


@triton.jit
def _normalise(
    x: tl.tensor, inside: tl.tensor, width: tl.tensor, eps: tl.tensor, RMS: tl.constexpr
) -> tl.tuple:
    """The normalised row and 1 / deviation. Centring twice removes the first mean's rounding
    error, which matters when the mean dwarfs the deviation."""
    if not RMS:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    scale = 1 / tl.sqrt(tl.sum(x * x) / width + eps)
    return x * scale, scale


@triton.jit
def _width_scale(full_width: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.where(full_width > 0, tl.sqrt_rn(full_width / tl.maximum(width, 1)), 1.0)


@Kernel
def layer_norm_forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    full_width: tl.int32,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    RMS: tl.constexpr,
    DROPOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    if row >= active(m, m_at):
        return
    width = aligned(active(n, n_at), ALIGN)
    offsets, inside = row.to(tl.int64) * aligned(n, ALIGN) + cols, cols < width
    values = load(x + offsets, inside)
    if DROPOUT:
        values *= factors(mask_key(rate, rate_at, seed, counter_at, 0), row, cols)
    if residual is not None:
        values += load(residual + offsets, inside)
    if total is not None:
        store(total + offsets, values, inside)
    values, _ = _normalise(values, inside, width, eps, RMS)
    if RMS:
        values *= _width_scale(full_width, width)
    if weight is not None:
        values *= load(weight + cols, inside)
    if bias is not None:
        values += load(bias + cols, inside)
    store(out + offsets, values, inside)


@Kernel
def layer_norm_backward_kernel(
    grad: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    parts: tl.tensor,
    eps: tl.float32,
    full_width: tl.int32,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    rate: tl.float32,
    rate_at: tl.int64,
    seed: tl.int64,
    counter_at: tl.int64,
    RMS: tl.constexpr,
    DROPOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    part, cols = tl.program_id(0), tl.arange(0, BLOCK)
    width = aligned(active(n, n_at), ALIGN)
    inside = cols < width
    if weight is not None:
        gains = load(weight + cols, inside)
    if DROPOUT:
        key = mask_key(rate, rate_at, seed, counter_at, 0)
    weight_grad, bias_grad = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in range(part, active(m, m_at), tl.num_programs(0)):
        row = tl.cast(i, tl.int64)
        offsets = row * aligned(n, ALIGN) + cols
        normed, scale = _normalise(load(total + offsets, inside), inside, width, eps, RMS)
        grads = load(grad + offsets, inside)
        if RMS:
            grads *= _width_scale(full_width, width)
        weight_grad += grads * normed
        bias_grad += grads
        if weight is not None:
            grads *= gains
        along = normed * tl.sum(grads * normed)
        grads = (grads - (along if RMS else tl.sum(grads) + along) / width) * scale
        if residual_grad is not None:
            store(residual_grad + offsets, grads, inside)
        if DROPOUT:
            grads *= factors(key, row, cols)
        store(x_grad + offsets, grads, inside)
    tl.store(parts + 2 * part * BLOCK + cols, weight_grad)
    tl.store(parts + (2 * part + 1) * BLOCK + cols, bias_grad)


@Kernel
def layer_norm_sum_kernel(
    parts: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    weight_length: tl.int32,
    bias_length: tl.int32,
    part_count: tl.int32,
    part_width: tl.int32,
    n: tl.int32,
    n_at: tl.int64,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cols, rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PARTS)[:, None]
    pointers = parts + 2 * rows * part_width + cols[None, :]
    inside = (rows < part_count) & (cols < active(n, n_at))[None, :]
    if weight_grad is not None:
        store(weight_grad + cols, tl.sum(load(pointers, inside), 0), cols < weight_length)
    if bias_grad is not None:
        store(bias_grad + cols, tl.sum(load(pointers + part_width, inside), 0), cols < bias_length)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _arguments(spec: NormSpec) -> tuple[object, ...]:
    return spec.eps, spec.full_width, *size_args(spec.rows, spec.width), *dropout_args(spec.dropout)


def _options(spec: NormSpec, x: Tensor, weight: Tensor | None) -> dict[str, int]:
    # The block fits the super width, so that a narrower subnet compiles nothing.
    widest = x.shape[1] if weight is None else weight.numel()
    return _options_for(widest, spec.is_rms, spec.dropout is not None, alignment(spec.width))


@cache
def _options_for(widest: int, is_rms: bool, has_dropout: bool, align: int) -> dict[str, int]:
    block = max(1 << (min(widest, 2**15) - 1).bit_length(), 128)
    return {
        "RMS": is_rms,
        "DROPOUT": has_dropout,
        "ALIGN": align,
        "BLOCK": block,
        # A fused multiply-add would leave a residue where a mean must cancel exactly.
        "enable_fp_fusion": False,
        "num_warps": min(max(block // 256, 1), 16),
    }


def layer_norm_forward(
    spec: NormSpec,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    total: Tensor | None,
    out: Tensor,
) -> None:
    tensors = *map(_dense, (x, residual, weight, bias)), total, out
    options = _options(spec, x, weight)
    layer_norm_forward_kernel(x.size(0), x.device, *tensors, *_arguments(spec), **options)


def layer_norm_backward(
    spec: NormSpec,
    grad: Tensor,
    total: Tensor,
    weight: Tensor | None,
    input_grads: tuple[Tensor, Tensor | None],
    parameter_grads: tuple[Tensor | None, Tensor | None],
) -> None:
    device, options = grad.device, _options(spec, grad, weight)
    count, part_width = min(max(grad.size(0), 1), _MAX_PARTS), options["BLOCK"]
    parts = grad.new_empty(count, 2, part_width, dtype=torch.float32)
    tensors = *map(_dense, (grad, total, weight)), *input_grads, parts
    layer_norm_backward_kernel(count, device, *tensors, *_arguments(spec), **options)
    lengths = [0 if g is None else g.numel() for g in parameter_grads]
    layer_norm_sum_kernel(
        ceil_div(max(lengths), 32),
        device,
        *(parts, *parameter_grads, *lengths, count, part_width, *size_args(spec.width)),
        PARTS=_MAX_PARTS,
        BLOCK=32,
        num_warps=8,
    )
