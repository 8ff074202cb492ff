"""The `cuda` back end: Triton, with CUDA C++ for calls that only stream weights or a cache."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor

from ..dtypes import DTYPE_CODES
from . import triton
from .interface import ACTIVATIONS, AttentionSpec, LinearSpec
from .triton.launch import address, scalar_args, size_args

try:
    native = import_module("ehat_kernels._cuda")
except ModuleNotFoundError:
    raise ImportError("eHAT was built without nvcc; install it again with nvcc on PATH") from None


def device_type() -> str:
    if not torch.cuda.is_available() or triton.device_type() != "cuda":
        raise LookupError("torch finds no GPU, or Triton is being interpreted")
    return "cuda"


def _target(device: torch.device) -> tuple[int, int]:
    return device.index, torch.cuda.current_stream(device).cuda_stream


def _array(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), DTYPE_CODES[x.dtype])


def _streams(x: Tensor, weights: Sequence[Tensor]) -> bool:
    near = int(weights[0].stride(1) == 1)
    return x.size(0) <= native.MAX_ROWS and all(
        weight.stride(near) == 1 and weight.dtype == weights[0].dtype for weight in weights
    )


def _stream_weights(
    spec: LinearSpec,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
) -> None:
    dtype, is_transposed = weights[0].dtype, weights[0].stride(1) != 1
    far = int(is_transposed)
    projections = [
        (w.data_ptr(), w.stride(far), _array(b), 0 if b is None else b.stride(0), _array(out))
        for w, b, out in zip(weights, biases, outs, strict=True)
    ]
    native.linear(
        *(_array(x), *x.stride(), projections, DTYPE_CODES[dtype], is_transposed),
        *map(size_args, (spec.rows, spec.out_features, spec.in_features)),
        ACTIVATIONS.index(spec.activation),
        _target(x.device),
    )


def _decode(spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor) -> None:
    native.decode(
        *((x.data_ptr(), x.stride(0), x.stride(1)) for x in qkv),
        *(_array(out), stats.data_ptr(), address(spec.key_mask), out.size(0)),
        *map(size_args, (spec.key_length, spec.heads, spec.width, spec.key_heads or spec.heads)),
        spec.reach_back,
        spec.scale is not None,
        scalar_args(1.0 if spec.scale is None else spec.scale),
        _target(out.device),
    )


class CudaKernels(triton.TritonKernels):
    streamed_rows = native.MAX_ROWS

    def check_device(self, device: torch.device) -> None:
        super().check_device(device)
        try:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                native.check_device()
        except RuntimeError as error:
            raise LookupError(str(error)) from error

    def linear_operands(
        self, spec: LinearSpec, x: Tensor, weights: Sequence[Tensor], for_backward: bool
    ) -> Sequence[Tensor]:
        if not for_backward and _streams(x, weights):
            return x, *weights
        return super().linear_operands(spec, x, weights, for_backward)

    def linear_forward(
        self,
        spec: LinearSpec,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outs: Sequence[Tensor],
        slope: Tensor | None,
    ) -> None:
        if slope is None and _streams(x, weights):
            return _stream_weights(spec, x, weights, biases, outs)
        super().linear_forward(spec, x, weights, biases, outs, slope)

    def attention_forward(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
    ) -> None:
        is_one_step = out.size(1) == 1 and spec.query_offsets is None and spec.dropout is None
        # Only Triton's kernel checks that groups of unknown size stay inside the keys.
        is_plain = spec.key_heads is None or type(spec.heads) is type(spec.width) is int
        if is_one_step and is_plain and spec.bias is None and all(x.stride(2) == 1 for x in qkv):
            return _decode(spec, qkv, out, stats)
        super().attention_forward(spec, qkv, out, stats)
