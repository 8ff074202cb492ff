"""Chooses the back end for a call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from ..dtypes import DTYPE_CODES
from . import amx
from .interface import Kernels
from .library import GpuAuto, LibraryKernels, abilities
from .library.operators import TorchOperators

NAMES = ("auto", "torch", "cpu", "triton", "cuda", "library")
WITHOUT_KERNELS = "library:torch"
_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_ON_ANY_DEVICE = ("auto", "torch", "library", WITHOUT_KERNELS)

_dispatch_modes = torch._C._len_torch_dispatch_stack
_chosen: ContextVar[str | None] = ContextVar("ehat_backend", default=None)
_open_choices: list[str] = []  # of all threads, newest first


class BackendError(RuntimeError):
    """A back end that was asked for by name does not exist, or cannot run the call."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `auto`, `torch`, `cpu`, `triton`, `cuda` or `library`.

    It overrides EHAT_BACKEND. `cpu:avx2` and the like pin an instruction set, and `library:torch`
    uses none of eHAT's kernels. A backward pass uses its forward's back end, but with activation
    checkpointing it must be called inside the block.
    """
    if name not in _ON_ANY_DEVICE:
        load(name)
    token = _chosen.set(name)
    _open_choices.insert(0, name)
    try:
        yield
    finally:
        _open_choices.remove(name)
        _chosen.reset(token)


def select(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """The kernels for a call, or None for the reference's path, which a compiler takes too."""
    if torch.compiler.is_compiling() or (_dispatch_modes() and _is_counting_flops()):
        return None
    kernels = _select(_asked_for(device), device, dtype)
    if forward_ad._current_level >= 0 and kernels is not None:  # a tangent would just be dropped
        raise RuntimeError('eHAT\'s kernels have no forward derivative; use the back end "torch"')
    return kernels


def _is_counting_flops() -> bool:
    """`FlopCounterMode` sees only torch's operators."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


@torch.compiler.assume_constant_result
def for_compiler(device: torch.device) -> str | None:
    """The name that a compiled call keeps, if it stands for kernels of eHAT's own."""
    name = _asked_for(device)
    if name in ("auto", "library"):
        return None if _best(device) == WITHOUT_KERNELS else name
    return None if name in _ON_ANY_DEVICE else name


def active_backend(device: torch.device | str, *, resolve: bool = True) -> str:
    """The name of the back end that would now serve float32 and 16-bit calls on a device.

    For `auto` that is its best kernels there, unless `resolve` is off.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    name = _asked_for(device)
    if not resolve:
        return name
    if _select(name, device, torch.float32) is None:
        return "torch"
    return _best(device) if name == "auto" else name


def _asked_for(device: torch.device) -> str:
    name = _chosen.get()
    # A GPU's backward runs in autograd's own thread, where checkpointing repeats the forward.
    if name is None and device.type != "cpu" and torch._C._current_graph_task_id() != -1:
        name = next(iter(_open_choices), None)
    return name or os.environ.get("EHAT_BACKEND") or "auto"


@cache
def load(name: str) -> tuple[Kernels, str]:
    """One of eHAT's own sets of kernels, and the type of device that they run on."""
    family, _, instruction_set = name.partition(":")
    try:
        if family == "cpu":
            from .cpu import CpuKernels

            return CpuKernels(instruction_set or None), "cpu"
        if name in _BEST_FIRST["cuda"] and not find_spec("triton"):
            raise ImportError("it needs: pip install triton")
        if name == "triton":
            from . import triton

            return triton.TritonKernels(), triton.device_type()
        if name == "cuda":
            from . import cuda

            return cuda.CudaKernels(), cuda.device_type()
    except (ImportError, LookupError) as error:
        raise BackendError(f"the {name} back end cannot run here: {error}") from error
    raise BackendError(f"there is no back end {name!r}; choose one of {', '.join(NAMES)}")


@cache
def _select(name: str, device: torch.device, dtype: torch.dtype) -> Kernels | None:
    is_served = dtype in DTYPE_CODES and device.type in _BEST_FIRST
    if name == "torch" or (name == "auto" and not is_served):
        return None
    kernels = named(name, device)
    if dtype not in DTYPE_CODES:
        raise BackendError(f"the {name} back end runs float32, bfloat16 and float16, not {dtype}")
    return kernels


@cache
def named(name: str, device: torch.device) -> Kernels:
    if name not in _ON_ANY_DEVICE:
        kernels, served = load(name)
        if device.type != served:
            raise BackendError(
                f"the {name} back end runs on {served} tensors, not on {device.type}"
            )
        try:
            kernels.check_device(device)
        except LookupError as error:
            raise BackendError(f"the {name} back end cannot run here: {error}") from error
        return kernels
    device_abilities = abilities.abilities_of(device)
    if name == WITHOUT_KERNELS or _best(device) == WITHOUT_KERNELS:
        return LibraryKernels(TorchOperators(), device_abilities)
    native = named(_best(device), device)
    if name == "library":
        return LibraryKernels(native, device_abilities)
    if native.is_for_gpu:
        return GpuAuto(native, device_abilities)
    return amx.AmxAuto(native, device_abilities) if amx.has_amx() else native


@cache
def _best(device: torch.device) -> str:
    failure = None
    for name in _BEST_FIRST.get(device.type, ()):
        try:
            named(name, device)
            return name
        except BackendError as error:
            failure = error
    if failure is not None:
        message = f"eHAT falls back to plain PyTorch's operators, because {failure}"
        warnings.warn(message, stacklevel=2)
    return WITHOUT_KERNELS
