"""Lookups in the leading columns of an embedding table."""

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import EmbeddingSpec, Kernels
from ..memory import empty, empty_like
from ..size import Size, SizeLike, capacity
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import (
    check_device,
    check_dims,
    check_size,
    compute_dtype,
    is_readable,
    leading,
    with_batch_shape,
)
from .base.registering import Flags, Kept, Operator, Tensors


@traceable
def sliced_embedding(
    ids: Tensor,
    weight: Tensor,
    width: SizeLike | None = None,
    *,
    padding_idx: int | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """`F.embedding(ids, weight[:, :width], padding_idx)`. `rows` counts the leading 1-D `ids`.

    An id out of range raises `IndexError`. Checking on a GPU would stall it, so there the kernel
    clamps the id and a later lookup raises.
    """
    compute_dtype({"weight": weight})
    check_dims("weight", weight, 2)
    check_device("weight", weight, ids.device)
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ids must be int64 or int32, not {ids.dtype}")
    if rows is not None:
        check_dims("ids, when their rows are given,", ids, 1)
    table_rows, device = weight.size(0), weight.device
    if table_rows == 0:
        raise ValueError("the table must have at least 1 row, not 0")
    if padding_idx is not None:
        if not -table_rows <= padding_idx < table_rows:
            raise IndexError(f"padding_idx: {host.bad_id_message(padding_idx, table_rows)}")
        padding_idx %= table_rows
    width = check_size("width", width, weight.size(1), "the table", device)
    rows = check_size("rows", rows, ids.numel(), "the number of ids", device)
    batch_shape = (capacity(rows),) if ids.dim() == 1 else ids.shape
    ids = leading(ids.reshape(-1), 0, rows)
    if is_readable(ids) and not isinstance(rows, Size):
        host.check_ids(ids, table_rows)

    spec = EmbeddingSpec(rows, width, padding_idx)
    kernels = backends.select(device, weight.dtype)
    if kernels is None:
        return with_batch_shape(_operator(spec, weight, ids), batch_shape)
    return with_batch_shape(apply(_Embedding, kernels, spec, ids, weight), batch_shape)


def _looked_up(kernels: Kernels, spec: EmbeddingSpec, weight: Tensor, ids: Tensor) -> Tensor:
    out = empty((ids.size(0), capacity(spec.width)), weight.dtype, weight.device)
    kernels.embedding_forward(spec, ids, weight, out)
    return out


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, kernels: Kernels, spec: EmbeddingSpec, ids: Tensor, weight: Tensor
    ) -> Tensor:
        keep(ctx, kernels, spec)
        ctx.save_for_backward(ids, weight)
        return _looked_up(kernels, spec, weight, ids)

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec = ctx.call
        ids, weight = ctx.saved_tensors
        weight_grad = empty_like(weight)
        kernels.embedding_backward(spec, ids, grad, weight_grad)
        return None, None, None, weight_grad


_Inputs = tuple[Tensor, Tensor]  # the weight and the ids


class _Operator(Operator[EmbeddingSpec, _Inputs]):
    def reference(self, spec: EmbeddingSpec, inputs: _Inputs) -> Tensor:
        return reference.embedding(spec, inputs[1], inputs[0])

    def forward(
        self, kernels: Kernels, spec: EmbeddingSpec, wanted: Flags, inputs: _Inputs
    ) -> Tensors:
        return [_looked_up(kernels, spec, *inputs)]

    def fake(self, spec: EmbeddingSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        return [inputs[0].new_empty(inputs[1].size(0), capacity(spec.width))]

    def backward(
        self, kernels: Kernels, spec: EmbeddingSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        kernels.embedding_backward(spec, inputs[1], grad, weight_grad := empty_like(inputs[0]))
        return [weight_grad]


_operator = _Operator("embedding", "Tensor weight, Tensor ids", EmbeddingSpec)
