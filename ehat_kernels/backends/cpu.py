"""The `cpu` back end, which calls the C++ kernels.

Those trust their arguments, so each view is checked here just before the call: a tensor may have
been swapped or resized since its forward pass.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dtypes import DTYPE_CODES
from ..extension import cpu_extension
from ..memory import empty_in_same_order, empty_like
from ..size import read
from . import host
from .host import linear_sizes
from .interface import (
    ACTIVATIONS,
    AdamWSpec,
    AdamWTensors,
    AttentionSpec,
    Bias,
    CrossEntropySpec,
    DivergenceSpec,
    Dropout,
    EmbeddingSpec,
    GateSpec,
    Kernels,
    LinearSpec,
    NormSpec,
    RotarySpec,
)

native = cpu_extension()
INSTRUCTION_SETS: dict[str, Any] = dict(native.instruction_sets())

_View = tuple[int, int, int, int, int, int]


def _address(x: Tensor, *extent: int) -> int:
    """The address of a tensor that is about to be used up to `extent`."""
    address, shape = x.data_ptr(), x.shape
    is_short = len(shape) != len(extent) or any(map(operator.lt, shape, extent))
    if is_short or not x.is_cpu or (address == 0 and all(extent)):
        raise ValueError(
            f"a kernel needs {list(extent)} elements in CPU memory from a tensor of shape "
            f"{list(shape)} on {x.device}: it has changed since the forward pass, or has no storage"
        )
    return address


def _dense_address(x: Tensor, dtype: torch.dtype, *extent: int) -> int:
    if x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"a contiguous {dtype} tensor has changed since the forward pass")
    return _address(x, *extent)


def _matrix(x: Tensor | None, rows: int, cols: int) -> _View | None:
    if x is None:
        return None
    address, (row_stride, col_stride) = _address(x, rows, cols), x.stride()
    return address, DTYPE_CODES[x.dtype], rows, cols, row_stride, col_stride


def _transposed(x: Tensor, rows: int, cols: int) -> _View:
    address, (row_stride, col_stride) = _address(x, rows, cols), x.stride()
    return address, DTYPE_CODES[x.dtype], cols, rows, col_stride, row_stride


def _vector(x: Tensor | None, length: int) -> _View | None:
    if x is None:
        return None
    return _address(x, length), DTYPE_CODES[x.dtype], 1, length, 0, x.stride(0)


def _batch(x: Tensor, shape: tuple[int, int, int], packed: bool) -> tuple[_View, int]:
    address, (batch_stride, row_stride, col_stride) = _address(x, *shape), x.stride()
    view = address, DTYPE_CODES[x.dtype], shape[1], shape[2], row_stride, col_stride
    return view, 0 if packed else batch_stride


def _bias(bias: Bias | None, whole: tuple[int, int, int, int]) -> tuple[int, Sequence[int], int]:
    """Its address, its strides over the `whole`, and a relative one's reach."""
    if bias is None:
        return 0, (0, 0, 0, 0), -1
    values = bias.values
    if values.dtype != torch.float32:
        raise ValueError("the bias has changed its dtype since the forward pass")
    needed = (*whole[:2], 1, max(values.size(3), 1)) if bias.is_relative else whole
    values = values.expand(
        *(n if size == 1 else -1 for size, n in zip(values.shape, needed, strict=True))
    )
    reach = (values.size(3) - 1) // 2 if bias.is_relative else -1
    return _address(values, *needed), values.stride(), reach


def _attention(
    spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
) -> tuple[object, list[tuple[int, int, int]], tuple[int, int, int, int]]:
    """The native problem, and the shapes in use of the queries, keys, values and scores."""
    heads, width, scale = host.read_heads(spec)
    batch, queries, keys = out.size(0), out.size(1), read(spec.key_length)
    group = host.read_group(spec)
    shapes = [(batch, queries, width), *[(batch, keys, width // group)] * 2]
    sequences, query_offsets, key_offsets = batch, [], []
    if spec.query_offsets is not None and spec.key_offsets is not None:
        query_offsets = host.read_offsets(spec.query_offsets, queries)
        key_offsets = host.read_offsets(spec.key_offsets, keys)
        sequences = min(len(query_offsets), len(key_offsets)) - 1
    packed, mask = bool(query_offsets), spec.key_mask
    problem = native.Attention(
        *(_batch(x, shape, packed) for x, shape in zip(qkv, shapes, strict=True)),
        _batch(out, shapes[0], packed),
        _dense_address(stats, torch.float32, heads, 2, batch * queries),
        stats.size(2),
        sequences,
        heads,
        query_offsets,
        key_offsets,
        0 if mask is None else _dense_address(mask, torch.bool, batch, keys),
        0 if mask is None or packed else mask.size(1),
        spec.reach_back,
        spec.reach_ahead,
        scale,
        host.read_dropout(spec.dropout),
        _bias(spec.bias, whole := (sequences, heads, queries, keys)),
        group,
    )
    return problem, shapes, whole


def _checked_ids(ids: Tensor, rows: int, table: Tensor) -> Tensor:
    _address(ids, rows)
    ids = (ids if ids.size(0) == rows else ids[:rows]).long().contiguous()
    host.check_ids(ids, table.size(0))
    return ids


def _zero_outside(grad: Tensor | None, *block: int) -> None:
    """Zeroes a parameter's contiguous gradient outside its leading block."""
    if grad is None or grad.shape == block:
        return
    (rows, cols), (height, width) = (1, *block)[-2:], (1, *grad.shape)[-2:]
    address = _dense_address(grad, grad.dtype, *block)
    whole = address, DTYPE_CODES[grad.dtype], height, width, width, 1
    native.zero_outside(whole, rows, cols, torch.get_num_threads())


class CpuKernels(Kernels):
    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or next(iter(INSTRUCTION_SETS))
        if self.instruction_set not in INSTRUCTION_SETS:
            raise LookupError(
                f"this processor has {', '.join(INSTRUCTION_SETS)}, but not {instruction_set}"
            )
        self._native = self.for_plans = INSTRUCTION_SETS[self.instruction_set]

    def peak_flops(self, dtype: torch.dtype) -> float:
        """Times multiply-adds on registers, on all of torch's threads."""
        return float(self._native.peak_flops(dtype == torch.bfloat16, torch.get_num_threads()))

    def _matmul(
        self,
        spec: LinearSpec,
        left: Sequence[_View | None],
        right: Sequence[_View | None],
        out: _View | None,
        *,
        bias: _View | None = None,
        multiplier: _View | None = None,
        addend: _View | None = None,
        activation: str | None = None,
        slope: _View | None = None,
        left_sums: _View | None = None,
    ) -> None:
        epilogue = bias, multiplier, addend, ACTIVATIONS.index(activation), slope, left_sums
        bf16 = spec.dtype == torch.bfloat16
        self._native.matmul(left, right, out, *epilogue, bf16, torch.get_num_threads())

    def linear_forward(
        self,
        spec: LinearSpec,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outs: Sequence[Tensor],
        slope: Tensor | None,
    ) -> None:
        m, n, k = linear_sizes(spec)
        for weight, bias, out in zip(weights, biases, outs, strict=True):
            self._matmul(
                spec,
                [_matrix(x, m, k)],
                [_matrix(weight, n, k)],
                _matrix(out, m, n),
                bias=_vector(bias, n),
                activation=spec.activation,
                slope=_matrix(slope, m, n),
            )

    def linear_input_grad(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        x_grad: Tensor,
        slope: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        m, n, k = linear_sizes(spec)
        self._matmul(
            spec,
            [_matrix(grad, m, n) for grad in grads],
            [_transposed(weight, n, k) for weight in weights],
            _matrix(x_grad, m, k),
            multiplier=_matrix(slope, m, k),
            addend=_matrix(addend, m, k),
        )

    def empty_weight_grad(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Laid out like a weight that is stored transposed, or autograd would copy it."""
        is_transposed = weight.stride() == (1, weight.shape[0])
        return empty_in_same_order(weight, dtype) if is_transposed else empty_like(weight, dtype)

    def linear_parameter_grads(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        x: Tensor,
        weight_grads: Sequence[Tensor],
        bias_grads: Sequence[Tensor | None],
        add_to_weights: bool = False,
    ) -> None:
        m, n, k = linear_sizes(spec)
        for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
            left, right = [_transposed(grad, m, n)], [_transposed(x, m, k)]
            block, sums = (n, k), _vector(bias_grad, n)
            if not weight_grad.is_contiguous():  # so its transpose is, and the factors swap
                if sums is not None:  # they are the left factor's, so a product of no columns
                    no_columns = [_transposed(x, m, 0)], _matrix(weight_grad, n, 0)
                    self._matmul(spec, left, *no_columns, left_sums=sums)
                left, right, weight_grad, block, sums = right, left, weight_grad.t(), (k, n), None
            out = _matrix(weight_grad, *block)
            addend = out if add_to_weights else None
            self._matmul(spec, left, right, out, addend=addend, left_sums=sums)
            if not add_to_weights:
                _zero_outside(weight_grad, *block)
            _zero_outside(bias_grad, n)

    def attention_forward(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
    ) -> None:
        problem, *_ = _attention(spec, qkv, out, stats)
        self._native.attention_forward(problem, torch.get_num_threads())

    def attention_backward(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        qkv_grads: Sequence[Tensor],
        bias_grad: Tensor | None,
    ) -> None:
        problem, shapes, whole = _attention(spec, qkv, out, stats)
        bias = spec.bias
        sums = None if bias is None or bias_grad is None else bias._replace(values=bias_grad)
        packed = spec.query_offsets is not None
        self._native.attention_backward(
            problem,
            _batch(grad, shapes[0], packed),
            *(_batch(x, shape, packed) for x, shape in zip(qkv_grads, shapes, strict=True)),
            _bias(sums, whole),
            torch.get_num_threads(),
        )

    def layer_norm_forward(
        self,
        spec: NormSpec,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        total: Tensor | None,
        out: Tensor,
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        self._native.layer_norm_forward(
            _matrix(x, rows, width),
            _matrix(residual, rows, width),
            _vector(weight, width),
            _vector(bias, width),
            _matrix(total, rows, width),
            _matrix(out, rows, width),
            spec.eps,
            host.read_dropout(spec.dropout),
            spec.is_rms,
            host.read_width_scale(spec),
            torch.get_num_threads(),
        )

    def layer_norm_backward(
        self,
        spec: NormSpec,
        grad: Tensor,
        total: Tensor,
        weight: Tensor | None,
        input_grads: tuple[Tensor, Tensor | None],
        parameter_grads: tuple[Tensor | None, Tensor | None],
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        self._native.layer_norm_backward(
            *(_matrix(tensor, rows, width) for tensor in (grad, total)),
            _vector(weight, width),
            *(_matrix(tensor, rows, width) for tensor in input_grads),
            *(_vector(tensor, width) for tensor in parameter_grads),
            spec.eps,
            host.read_dropout(spec.dropout),
            spec.is_rms,
            host.read_width_scale(spec),
            torch.get_num_threads(),
        )
        for parameter_grad in parameter_grads:
            _zero_outside(parameter_grad, width)

    def embedding_forward(
        self, spec: EmbeddingSpec, ids: Tensor, weight: Tensor, out: Tensor
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        ids = _checked_ids(ids, rows, weight)
        self._native.embedding_forward(
            ids.data_ptr(),
            _matrix(weight, weight.size(0), width),
            _matrix(out, rows, width),
            torch.get_num_threads(),
        )

    def embedding_backward(
        self, spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        _address(weight_grad, 0, width)
        ids = _checked_ids(ids, rows, weight_grad)
        self._native.embedding_backward(
            ids.data_ptr(),
            _matrix(grad, rows, width),
            _matrix(weight_grad, *weight_grad.shape),
            -1 if spec.padding_idx is None else spec.padding_idx,
            torch.get_num_threads(),
        )

    def dropout(self, dropout: Dropout, x: Tensor, out: Tensor) -> None:
        self._native.dropout(
            *(_matrix(t, *out.shape) for t in (x, out)),
            host.read_dropout(dropout),
            torch.get_num_threads(),
        )

    def _sum(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        self._native.add(*(_matrix(t, *out.shape) for t in (a, b, out)), torch.get_num_threads())

    def cross_entropy(
        self, spec: CrossEntropySpec, logits: Tensor, labels: Tensor, losses: Tensor
    ) -> None:
        rows, classes = read(spec.rows), logits.size(1)
        _address(labels, rows)
        host.check_labels(labels[:rows], classes)
        self._native.cross_entropy(
            _matrix(logits, rows, classes),
            labels[:rows].tolist(),
            _dense_address(losses, torch.float32, rows),
            spec.smoothing,
            spec.with_grad,
            torch.get_num_threads(),
        )

    def divergence(
        self,
        spec: DivergenceSpec,
        logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor,
        losses: Tensor,
    ) -> None:
        rows, classes = read(spec.rows), logits.size(1)
        _address(labels, rows)
        self._native.divergence(
            *(_matrix(t, rows, classes) for t in (logits, teacher_logits)),
            labels[:rows].tolist(),
            _dense_address(losses, torch.float32, rows),
            spec.temperature,
            spec.with_grad,
            torch.get_num_threads(),
        )

    def rotary(self, spec: RotarySpec, x: Tensor, cos_sin: Tensor, out: Tensor) -> None:
        rows, width, size = read(spec.rows), read(spec.width), cos_sin.size(1) // 2 * 2
        host.check_whole_heads(width, size)
        views = _matrix(x, rows, width), _matrix(cos_sin, rows, size), _matrix(out, rows, width)
        self._native.rotary(*views, spec.backwards, torch.get_num_threads())

    def gate(
        self, spec: GateSpec, gate: Tensor, up: Tensor, product: Tensor, grads: Sequence[Tensor]
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        views = (_matrix(t, rows, width) for t in (gate, up, product, *(grads or (None,) * 3)))
        self._native.gate(*views, ACTIVATIONS.index(spec.activation), torch.get_num_threads())

    def adamw(self, spec: AdamWSpec, tensors: AdamWTensors) -> None:
        if spec.found_inf is not None and spec.found_inf:
            return
        torch._foreach_add_(tensors.steps, 1)
        grad_scale = 1.0 if spec.grad_scale is None else float(spec.grad_scale)
        settings = float(spec.lr), *spec.betas, spec.eps, spec.weight_decay, grad_scale
        self._native.adamw(
            [*zip(*tensors, strict=True)], *settings, spec.active_only, torch.get_num_threads()
        )
