"""The Triton kernels, with CUDA C++ for the calls that only stream weights or a cache."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor

from . import triton
from .interface import ACTIVATIONS, DTYPE_CODES, AttentionSpec, LinearSpec
from .triton import (
    adamw,
    attention_backward,
    cross_entropy,
    dropout,
    embedding_backward,
    embedding_forward,
    layer_norm_backward,
    layer_norm_forward,
    linear_input_grad,
    linear_parameter_grads,
)
from .triton.launch import address, scalar_args, size_args

__all__ = [
    "adamw",
    "attention_backward",
    "attention_forward",
    "cross_entropy",
    "device_type",
    "dropout",
    "embedding_backward",
    "embedding_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "linear_forward",
    "linear_input_grad",
    "linear_parameter_grads",
]

try:
    native = import_module("ehat_kernels._cuda")
except ModuleNotFoundError:
    raise ImportError("eHAT was built without nvcc; install it again with nvcc on PATH") from None


def device_type() -> str:
    if not torch.cuda.is_available() or triton.device_type() != "cuda":
        raise LookupError("torch finds no GPU, or Triton is being interpreted")
    try:
        native.check_device()
    except RuntimeError as error:
        raise LookupError(str(error)) from error
    return "cuda"


def _target(device: torch.device) -> tuple[int, int]:
    return device.index, torch.cuda.current_stream(device).cuda_stream


def _array(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), DTYPE_CODES[x.dtype])


def linear_forward(
    spec: LinearSpec,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    slope: Tensor | None,
) -> None:
    dtype, is_transposed = weights[0].dtype, weights[0].stride(1) != 1
    near, far = (0, 1) if is_transposed else (1, 0)
    if (
        x.size(0) > native.MAX_ROWS
        or slope is not None
        or any(weight.stride(near) != 1 or weight.dtype != dtype for weight in weights)
    ):
        return triton.linear_forward(spec, x, weights, biases, outs, slope)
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


def attention_forward(
    spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
) -> None:
    if (
        out.size(1) != 1
        or spec.query_offsets is not None
        or spec.dropout is not None
        or any(x.stride(2) != 1 for x in qkv)
    ):
        return triton.attention_forward(spec, qkv, out, stats)
    native.decode(
        *((x.data_ptr(), x.stride(0), x.stride(1)) for x in qkv),
        *(_array(out), stats.data_ptr(), address(spec.key_mask), out.size(0)),
        *map(size_args, (spec.key_length, spec.heads, spec.width)),
        spec.reach_back,
        spec.scale is not None,
        scalar_args(1.0 if spec.scale is None else spec.scale),
        _target(out.device),
    )
