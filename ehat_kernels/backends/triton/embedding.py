"""Embedding lookups. The gradients of a repeated id are added atomically, in no fixed order,
unless torch is in its deterministic mode."""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from ...size import Size
from .. import host
from ..interface import EmbeddingSpec
from ..library.operators import add_rows_in_order
from .common import active, load
from .launch import Kernel, size_args

_BLOCK = 512


@Kernel
def embedding_forward_kernel(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    table_rows: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row, width = tl.program_id(0).to(tl.int64), active(n, n_at)
    if row >= active(m, m_at):
        return
    wanted = tl.load(ids + row).to(tl.int64)
    found = tl.minimum(tl.maximum(wanted, 0), table_rows - 1)
    if found != wanted:
        tl.store(fault, wanted)
        tl.store(fault + 1, table_rows)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        values = tl.load(table + found * row_stride + cols * col_stride, cols < width, other=0.0)
        tl.store(out + row * n + cols, values, cols < width)


@Kernel
def embedding_backward_kernel(
    ids: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    table_rows: tl.int64,
    table_width: tl.int64,
    padding_id: tl.int64,
    m: tl.int32,
    m_at: tl.int64,
    n: tl.int32,
    n_at: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row, width = tl.program_id(0).to(tl.int64), active(n, n_at)
    if row >= active(m, m_at):
        return
    target = tl.load(ids + row).to(tl.int64)
    if (target != padding_id) & (target >= 0) & (target < table_rows):
        for start in range(0, width, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            values = load(grad + row * n + cols, cols < width)
            tl.atomic_add(sums + target * table_width + cols, values, cols < width, sem="relaxed")


@cache
def _fault() -> tuple[Tensor, memoryview]:
    """Where kernels leave (bad id, table rows): host memory, which is read without waiting."""
    with torch.inference_mode(False):
        fault = torch.zeros(
            2, dtype=torch.int64, device="cpu", pin_memory=torch.cuda.is_available()
        )
    return fault, fault.numpy().data


def embedding_forward(spec: EmbeddingSpec, ids: Tensor, weight: Tensor, out: Tensor) -> None:
    fault, on_host = _fault()
    bad_id, table_rows = on_host
    if table_rows:
        on_host[1] = 0
        raise IndexError(f"in an earlier lookup, {host.bad_id_message(bad_id, table_rows)}")
    embedding_forward_kernel(
        ids.size(0),
        out.device,
        *(ids.contiguous(), weight, out, fault, weight.size(0), *weight.stride()),
        *size_args(spec.rows, spec.width),
        BLOCK=_BLOCK,
    )


def _add_in_order(spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor) -> None:
    known = ids.clamp(0, len(weight_grad) - 1)
    counts = (known == ids)[:, None]
    for size, shape in (spec.rows, (-1, 1)), (spec.width, (1, -1)):
        if isinstance(size, Size):
            inside = torch.arange(size.capacity, device=ids.device) < size.value
            counts = counts & inside.view(shape)
    add_rows_in_order(spec, known, grad.where(counts, 0), weight_grad)


def embedding_backward(spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor) -> None:
    if host.must_repeat_exactly():
        return _add_in_order(spec, ids, grad, weight_grad)
    is_fp32 = weight_grad.dtype == torch.float32
    sums = weight_grad.zero_() if is_fp32 else torch.zeros_like(weight_grad, dtype=torch.float32)
    embedding_backward_kernel(
        ids.size(0),
        grad.device,
        *(ids.contiguous(), grad.contiguous(), sums, *sums.shape),
        -1 if spec.padding_idx is None else spec.padding_idx,
        *size_args(spec.rows, spec.width),
        BLOCK=_BLOCK,
    )
    if not is_fp32:
        weight_grad.copy_(sums)
