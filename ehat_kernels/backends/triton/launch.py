"""The host side that all kernels share: declaring them, passing sizes, launching."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...size import SizeLike
from ..interface import Dropout

INTERPRETED = bool(triton.knobs.runtime.interpret)
PROFILERS = triton.knobs.runtime.launch_enter_hook.calls  # which only Triton's own path calls
# `torch.cuda.current_device` would first look whether CUDA has been started.
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
COMPILER_OPTIONS: dict[str, object] = {"enable_fp_fusion": True}
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# By thread, what takes its launches while a tape is made.
observers: dict[int, Callable[..., None]] = {}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# A compiled kernel's launcher, what finds the stream, and its first and last arguments.
_Variant = tuple[
    Callable[..., None], Callable[[int | None], object], Sequence[object], Sequence[object]
]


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
        self._tensors = [i for i, kind in enumerate(kinds.values()) if kind is tl.tensor]
        self._tuples = [i for i, kind in enumerate(kinds.values()) if kind is tl.tuple]
        self._constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        fixed = [
            name
            for name, kind in kinds.items()
            if kind is tl.int32 or kind is tl.int64 or name.endswith(("ids", "offsets", "mask"))
        ]
        self.jitted = triton.jit(function, do_not_specialize=fixed)
        self.variants: dict[Hashable, _Variant] = {}

    def key(self, index: int | None, args: Sequence[Any], options: dict[str, object]) -> Hashable:
        kinds = [index, *options.values()]
        for i in self._tensors:
            x = args[i]
            kinds.append(x if x is None else x.dtype if x.data_ptr() % 16 == 0 else (x.dtype,))
        for i in self._tuples:
            for x in args[i] or ():
                kinds.append(x.dtype if x.data_ptr() % 16 == 0 else (x.dtype,))
            kinds.append(None)
        return tuple(kinds)

    def __call__(
        self, programs: int, device: torch.device, *args: object, **options: object
    ) -> None:
        """Launches on one grid axis, since the others end at 65,535, and on the tensors' device."""
        if programs == 0:
            return
        index = device.index
        if index is not None and index != _current_device():
            with torch.cuda.device(index):
                return self(programs, device, *args, **options)
        if observers and (observer := observers.get(get_ident())):
            return observer(self, programs, device, args, options)
        variant = self.variants.get(key := self.key(index, args, options))
        if variant is not None and not PROFILERS:
            launch, stream_of, handles, constants = variant
            launch(programs, 1, 1, stream_of(index), *handles, *args, *constants)
            return
        options = COMPILER_OPTIONS | options
        compiled = _with_scratch(device, self.jitted[programs,])(*args, **options)
        if compiled is not None:  # the interpreter compiles nothing
            stream_of = triton.runtime.driver.active.get_current_stream
            handles = compiled.function, compiled.packed_metadata, None, None, None  # and no hooks
            constants = [options[name] for name in self._constants]
            launch = compiled.run
            if compiled.metadata.global_scratch_size:
                launch = _with_scratch(device, launch)
            self.variants[key] = launch, stream_of, handles, constants


def _with_scratch(
    device: torch.device, launch: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    """Gives a launch the memory in which its kernel makes tensor descriptors.

    That is torch's, so it follows the stream, and under capture comes from the graph's pool. Triton
    keeps its allocator in a context variable. Setting it in a copy of the context works in any
    thread, autograd's too, and leaves the user's allocator as it is.
    """

    def allocate(size: int, alignment: int, stream: int | None) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)  # aligned to 512 bytes

    def run(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        triton.set_allocator(allocate)
        return launch(*args, **options)

    return lambda *args, **options: copy_context().run(run, *args, **options)


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def address(scalar: Tensor | None) -> int:
    """A device scalar goes to a kernel as a plain number, 0 if absent. One compiled variant then
    serves host and device values alike, and the launch has no tensor to inspect."""
    return 0 if scalar is None else scalar.data_ptr()


def size_args(*sizes: SizeLike) -> list[int]:
    """For each, the two arguments that `active` takes."""
    found: list[int] = []
    for size in sizes:
        found += (size, 0) if isinstance(size, int) else (size.capacity, size.value.data_ptr())
    return found


def scalar_args(value: float | Tensor) -> tuple[float, int]:
    """The two arguments that `scalar` takes."""
    return (value, 0) if isinstance(value, float) else (0.0, value.data_ptr())


def dropout_args(dropout: Dropout | None) -> tuple[float, int, int, int]:
    if dropout is None:
        return 0.0, 0, 0, 0
    return *scalar_args(dropout.rate), dropout.seed, address(dropout.counter)


def alignment(*sizes: SizeLike) -> int:
    """4 if it divides all these sizes and strides, else 1: two variants serve every subnet."""
    for size in sizes:
        if (size if isinstance(size, int) else size.multiple) % 4:
            return 1
    return 4


def alike(tensors: Sequence[Tensor | None]) -> bool:
    """Whether one set of strides and one dtype describe them all."""
    first, *others = tensors
    if first is None:
        return all(x is None for x in others)
    shape, strides, dtype = first.shape, first.stride(), first.dtype
    for x in others:
        if x is None or x.dtype is not dtype or x.stride() != strides or x.shape != shape:
            return False
    return True


def unit_stride(x: Tensor) -> Tensor:
    """An activation whose channels are adjacent. Only transposed or expanded ones are copied."""
    return x if x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


def dot_precision(dtype: torch.dtype) -> str:
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if exact else "tf32"
