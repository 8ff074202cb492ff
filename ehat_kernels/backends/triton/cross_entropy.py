"""Each row's cross-entropy, after which the logits are replaced by their gradient."""

import triton.language as tl
from torch import Tensor

from ..interface import IGNORED_LABEL, CrossEntropySpec
from .common import active, aligned, load, store
from .launch import Kernel, size_args

_IGNORED = tl.constexpr(IGNORED_LABEL)


@Kernel
def cross_entropy_kernel(
    logits: tl.tensor,
    label_ids: tl.tensor,
    row_losses: tl.tensor,
    classes: tl.int32,
    stride: tl.int32,
    smoothing: tl.float32,
    m: tl.int32,
    m_at: tl.int64,
    WITH_GRAD: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= active(m, m_at):
        return
    logits += row.to(tl.int64) * aligned(stride, ALIGN)
    padded = aligned(classes + ALIGN - 1, ALIGN)  # so that whole vectors move
    label = tl.load(label_ids + row)
    counts = label != _IGNORED
    length = tl.where(counts, classes, 0)
    # Each lane keeps its own running softmax, so the loop needs no reduction.
    tops = tl.full((BLOCK,), -3e38, tl.float32)
    totals, sums, chosen = tl.zeros_like(tops), tl.zeros_like(tops), tl.zeros_like(tops)
    for start in range(0, length, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.where(cols < classes, load(logits + cols, cols < padded), float("-inf"))
        higher = tl.maximum(tops, x)
        totals = totals * tl.exp(tops - higher) + tl.exp(x - higher)
        tops = higher
        sums += tl.where(cols < classes, x, 0.0)
        chosen += tl.where(cols == label, x, 0.0)
    top = tl.max(tops)
    total = tl.where(counts, tl.sum(totals * tl.exp(tops - top)), 1.0)
    loss = tl.log(total) + (1 - smoothing) * (top - tl.sum(chosen))
    loss += smoothing * tl.where(smoothing > 0, top - tl.sum(sums) / classes, 0.0)
    loss = tl.where((label >= 0) & (label < classes), loss, float("nan"))
    tl.store(row_losses + row, tl.where(counts, loss, 0.0))
    if WITH_GRAD:
        for start in range(0, classes, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.where(cols < length, load(logits + cols, cols < padded), float("-inf"))
            targets = smoothing / classes + tl.where(cols == label, 1 - smoothing, 0.0)
            grad = tl.exp(x - top) / total - tl.where(cols < length, targets, 0.0)
            tl.debug_barrier()  # loads and stores may be spread differently over the threads
            store(logits + cols, grad, cols < padded)


def cross_entropy(spec: CrossEntropySpec, logits: Tensor, labels: Tensor, losses: Tensor) -> None:
    cross_entropy_kernel(
        logits.size(0),
        logits.device,
        *(logits, labels, losses, logits.size(1), logits.stride(0), spec.smoothing),
        *size_args(spec.rows),
        WITH_GRAD=spec.with_grad,
        ALIGN=1 if logits.stride(0) % 8 else 8,
        BLOCK=2048,
        num_warps=8,
    )
