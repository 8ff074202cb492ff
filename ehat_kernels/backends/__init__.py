"""Chooses the back end for a call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from .interface import Kernels

NAMES = ("auto", "torch", "cpu", "triton")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("triton",)}

_chosen: ContextVar[str | None] = ContextVar("ehat_backend", default=None)


class BackendError(RuntimeError):
    """A back end that was asked for by name does not exist, or cannot run the call."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `torch`, `cpu`, `triton` or `auto`, whatever `EHAT_BACKEND` says.

    `cpu:avx2` and the like pin an instruction set. A backward pass uses its forward's back end.
    """
    if name not in ("auto", "torch"):
        load(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def select(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """The kernels for a call, or None for the reference."""
    return _select(_chosen.get() or os.environ.get("EHAT_BACKEND") or "auto", device.type, dtype)


@cache
def load(name: str) -> tuple[Kernels, str]:
    """A back end's kernels, and the type of device that they run on."""
    family, _, instruction_set = name.partition(":")
    try:
        if family == "cpu":
            from .cpu import CpuKernels

            return CpuKernels(instruction_set or None), "cpu"
        if name == "triton":
            from . import triton

            return triton, triton.device_type()
    except (ImportError, LookupError) as error:
        raise BackendError(f"the {name} back end cannot run here: {error}") from error
    raise BackendError(f"there is no back end {name!r}; choose one of {', '.join(NAMES)}")


@cache
def _select(name: str, device_type: str, dtype: torch.dtype) -> Kernels | None:
    if name == "torch":
        return None
    if name == "auto":
        return _best(device_type) if dtype in KERNEL_DTYPES else None
    kernels, served = load(name)
    if device_type != served:
        raise BackendError(f"the {name} back end runs on {served} tensors, not on {device_type}")
    if dtype not in KERNEL_DTYPES:
        raise BackendError(f"the {name} back end runs float32, bfloat16 and float16, not {dtype}")
    return kernels


@cache
def _best(device_type: str) -> Kernels | None:
    failure = None
    for name in _BEST_FIRST.get(device_type, ()):
        try:
            kernels, served = load(name)
        except BackendError as error:
            failure = error
            continue
        if name == "cpu":
            from .amx import AmxKernels, has_amx

            return AmxKernels() if has_amx() else kernels
        if served == device_type:
            return kernels
    if failure is not None:
        warnings.warn(f"eHAT falls back to plain PyTorch, because {failure}", stacklevel=2)
    return None
