"""Chooses the back end for a call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import torch

from .interface import DTYPE_CODES, Kernels

NAMES = ("auto", "torch", "cpu", "triton", "cuda")
_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_chosen: ContextVar[str | None] = ContextVar("ehat_backend", default=None)
_open_choices: list[str] = []  # of all threads, newest first


class BackendError(RuntimeError):
    """A back end that was asked for by name does not exist, or cannot run the call."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on `auto`, `torch`, `cpu`, `triton` or `cuda`.

    It overrides EHAT_BACKEND. `cpu:avx2` and the like pin an instruction set. A backward pass uses
    its forward's back end, but with activation checkpointing it must be called inside the block.
    """
    if name not in ("auto", "torch"):
        load(name)
    token = _chosen.set(name)
    _open_choices.insert(0, name)
    try:
        yield
    finally:
        _open_choices.remove(name)
        _chosen.reset(token)


def select(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """The kernels for a call, or None for the reference."""
    return _select(_asked_for(device), device.type, dtype)


def active_backend(device: torch.device | str) -> str:
    """The name of the back end that would now serve float32 and 16-bit calls on a device."""
    device = torch.device(device)
    if select(device, torch.float32) is None:
        return "torch"
    name = _asked_for(device)
    return _best(device.type) if name == "auto" else name


def _asked_for(device: torch.device) -> str:
    name = _chosen.get()
    # A GPU's backward runs in autograd's own thread, where checkpointing repeats the forward.
    if name is None and device.type != "cpu" and torch._C._current_graph_task_id() != -1:
        name = next(iter(_open_choices), None)
    return name or os.environ.get("EHAT_BACKEND") or "auto"


@cache
def load(name: str) -> tuple[Kernels, str]:
    """A back end's kernels, and the type of device that they run on."""
    family, _, instruction_set = name.partition(":")
    try:
        if family == "cpu":
            from .cpu import CpuKernels

            return CpuKernels(instruction_set or None), "cpu"
        if name in _BEST_FIRST["cuda"] and not find_spec("triton"):
            raise ImportError("it needs: pip install triton")
        if name == "triton":
            from . import triton

            return triton, triton.device_type()
        if name == "cuda":
            from . import cuda

            return cuda, cuda.device_type()
    except (ImportError, LookupError) as error:
        raise BackendError(f"the {name} back end cannot run here: {error}") from error
    raise BackendError(f"there is no back end {name!r}; choose one of {', '.join(NAMES)}")


@cache
def _select(name: str, device_type: str, dtype: torch.dtype) -> Kernels | None:
    if name == "auto":
        name = _best(device_type) if dtype in DTYPE_CODES else "torch"
        if name == "cpu":
            from . import amx

            if amx.has_amx():
                return amx.AmxKernels()
    if name == "torch":
        return None
    kernels, served = load(name)
    if device_type != served:
        raise BackendError(f"the {name} back end runs on {served} tensors, not on {device_type}")
    if dtype not in DTYPE_CODES:
        raise BackendError(f"the {name} back end runs float32, bfloat16 and float16, not {dtype}")
    return kernels


@cache
def _best(device_type: str) -> str:
    failure = None
    for name in _BEST_FIRST.get(device_type, ()):
        try:
            if load(name)[1] == device_type:
                return name
        except BackendError as error:
            failure = error
    if failure is not None:
        warnings.warn(f"eHAT falls back to plain PyTorch, because {failure}", stacklevel=2)
    return "torch"
