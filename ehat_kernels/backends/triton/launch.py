"""The host side that all kernels share: declaring them, passing sizes, launching."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...size import Size, SizeLike
from ..interface import Dropout

INTERPRETED = bool(triton.knobs.runtime.interpret)
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def device_type() -> str:
    if INTERPRETED:
        return "cpu"
    if not torch.cuda.is_available():
        raise LookupError("torch finds no GPU (TRITON_INTERPRET=1 runs the kernels on the CPU)")
    return "cuda"


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without a new compilation for each class of integer, or for each alignment of
    the small index arrays."""
    fixed = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name.endswith(("ids", "offsets", "mask"))
        or any(parameter.annotation is t for t in (tl.int32, tl.int64))
    ]
    return triton.jit(function, do_not_specialize=fixed)


def launch(function: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Launches on one grid axis, since the others end at 65,535, and on the tensors' device."""
    if programs == 0:
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(function, programs, device, *args, **options)
    function.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def address(scalar: Tensor | None) -> int:
    """A device scalar goes to a kernel as a plain number, 0 if absent. One compiled variant then
    serves host and device values alike, and the launch has no tensor to inspect."""
    return 0 if scalar is None else scalar.data_ptr()


def size_args(size: SizeLike) -> tuple[int, int]:
    """The two arguments that `active` takes."""
    return (size.capacity, size.value.data_ptr()) if isinstance(size, Size) else (size, 0)


def scalar_args(value: float | Tensor) -> tuple[float, int]:
    """The two arguments that `scalar` takes."""
    return (0.0, value.data_ptr()) if isinstance(value, Tensor) else (value, 0)


def dropout_args(dropout: Dropout | None) -> tuple[float, int, int, int]:
    if dropout is None:
        return 0.0, 0, 0, 0
    return *scalar_args(dropout.rate), dropout.seed, address(dropout.counter)


def alignment(*sizes: SizeLike) -> int:
    """4 if it divides all these sizes and strides, else 1: two variants serve every subnet."""
    common = math.gcd(*(s.multiple if isinstance(s, Size) else s for s in sizes))
    return 1 if common % 4 else 4


def unit_stride(x: Tensor) -> Tensor:
    """An activation whose channels are adjacent. Only transposed or expanded ones are copied."""
    return x if x.stride(-1) == 1 else x.contiguous()


def dot_precision(dtype: torch.dtype) -> str:
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"
