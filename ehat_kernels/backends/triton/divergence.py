"""Each row's Kullback-Leibler divergence from a teacher, times the temperature's square."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import IGNORED_LABEL, DivergenceSpec
from .common import active, aligned, load, store
from .launch import Kernel, size_args

_IGNORED = tl.constexpr(IGNORED_LABEL)


@triton.jit
def _softened(
    row: tl.tensor, cols: tl.tensor, sizes: tl.tuple, temperature: tl.tensor
) -> tl.tensor:
    length, padded = sizes
    return tl.where(cols < length, load(row + cols, cols < padded) / temperature, float("-inf"))


@triton.jit
def _softmax(
    row: tl.tensor, sizes: tl.tuple, temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The largest softened logit, and the logarithm of the sum that is relative to it."""
    tops = tl.full((BLOCK,), -3e38, tl.float32)
    totals = tl.zeros_like(tops)
    for start in range(0, sizes[0], BLOCK):
        x = _softened(row, start + tl.arange(0, BLOCK), sizes, temperature)
        higher = tl.maximum(tops, x)
        totals = totals * tl.exp(tops - higher) + tl.exp(x - higher)
        tops = higher
    top = tl.max(tops)
    return top, tl.log(tl.where(sizes[0] > 0, tl.sum(totals * tl.exp(tops - top)), 1.0))


@Kernel
def divergence_kernel(
    logits: tl.tensor,
    teacher_logits: tl.tensor,
    label_ids: tl.tensor,
    row_losses: tl.tensor,
    classes: tl.int32,
    stride: tl.int32,
    temperature: tl.float32,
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
    teacher_logits += row.to(tl.int64) * aligned(stride, ALIGN)
    padded = aligned(classes + ALIGN - 1, ALIGN)  # so that whole vectors move
    sizes = (tl.where(tl.load(label_ids + row) != _IGNORED, classes, 0), padded)
    student_top, student_total = _softmax(logits, sizes, temperature, BLOCK)
    top, total = _softmax(teacher_logits, sizes, temperature, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, classes, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        student = _softened(logits, cols, sizes, temperature) - student_top - student_total
        teacher = _softened(teacher_logits, cols, sizes, temperature) - top - total
        probs = tl.exp(teacher)
        sums += probs * (tl.where(probs == 0, 0.0, teacher) - tl.where(probs == 0, 0.0, student))
        if WITH_GRAD:
            tl.debug_barrier()  # loads and stores may be spread differently over the threads
            store(teacher_logits + cols, (tl.exp(student) - probs) * temperature, cols < padded)
    tl.store(row_losses + row, temperature * temperature * tl.sum(sums))


def divergence(
    spec: DivergenceSpec, logits: Tensor, teacher_logits: Tensor, labels: Tensor, losses: Tensor
) -> None:
    divergence_kernel(
        logits.size(0),
        logits.device,
        *(logits, teacher_logits, labels, losses),
        *(logits.size(1), logits.stride(0), spec.temperature),
        *size_args(spec.rows),
        WITH_GRAD=spec.with_grad,
        ALIGN=1 if logits.stride(0) % 8 else 8,
        BLOCK=2048,
        num_warps=8,
    )
