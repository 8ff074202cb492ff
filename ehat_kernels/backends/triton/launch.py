"""The host side that all kernels share: declaring them, passing sizes, launching."""

import inspect
import math
from collections.abc import Callable, Hashable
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


class Kernel:
    """`triton.jit` with fewer compilations and cheaper launches.

    Numbers are never specialised, so a compiled variant depends only on the tensors' dtypes and
    alignment and on the compile-time options. That key is much cheaper than Triton's own.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        self._tensors = [
            i for i, kind in enumerate(kinds.values()) if kind is tl.tensor or kind is tl.tuple
        ]
        self._constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        fixed = [
            name
            for name, kind in kinds.items()
            if kind is tl.int32 or kind is tl.int64 or name.endswith(("ids", "offsets", "mask"))
        ]
        self.jitted = triton.jit(function, do_not_specialize=fixed)
        self.variants: dict[Hashable, tuple[Any, list[Any]]] = {}

    def __call__(self, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
        """Launches on one grid axis, since the others end at 65,535, and on the tensors' device."""
        if programs == 0:
            return
        index = device.index
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(programs, device, *args, **options)
        key = index, *options.values(), *[_kind(args[i]) for i in self._tensors]
        if (variant := self.variants.get(key)) is not None:
            compiled, constants = variant
            compiled[programs, 1, 1](*args, *constants)
            return
        compiled = self.jitted[programs,](*args, **{"enable_fp_fusion": True, **options})
        if compiled is not None:  # the interpreter compiles nothing
            self.variants[key] = compiled, [options[name] for name in self._constants]


def _kind(argument: Any) -> Hashable:
    if argument is None:
        return None
    if type(argument) is tuple:
        return tuple(map(_kind, argument))
    return argument.dtype, argument.data_ptr() % 16 == 0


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
