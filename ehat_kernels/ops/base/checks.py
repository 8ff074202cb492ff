"""Argument checks that the ops share. None of them waits for a GPU."""

import operator

import torch
from torch import Tensor

from ...size import Size, SizeLike, capacity

MAX_SIZE = 2**31 - 2**16  # kernels hold sizes in 32 bits, and round them up to whole tiles


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the input is on {device}")


def check_dims(name: str, x: Tensor, *allowed: int) -> None:
    if x.dim() not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ValueError(f"{name} must have {wanted} dimensions, not the shape {list(x.shape)}")


def compute_dtype(tensors: dict[str, Tensor | None]) -> torch.dtype:
    """The dtype that autocast asks for, or else the one that all the tensors must share."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record eHAT's ops: it would miss the kernels")
    first_name, first = next(iter(tensors.items()))
    assert first is not None
    device, dtype = first.device, first.dtype
    kind = device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64
    for name, x in tensors.items():
        if x is None or (x.dtype is dtype in _FLOATS and x.device == device):
            continue
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but {first_name} is on {device}")
        if x.dtype not in _FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {x.dtype}")
        if x.dtype != dtype and (not autocast or x.dtype == torch.float64):
            raise TypeError(f"{name} is {x.dtype}, but {first_name} is {dtype}")
    return torch.get_autocast_dtype(kind) if autocast else dtype


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_size(
    name: str, size: SizeLike | None, limit: int, source: str, device: torch.device, least: int = 0
) -> SizeLike:
    """`size`, which must fit the `limit` that `source` sets and defaults to it."""
    if type(size) is int and least <= size <= limit <= MAX_SIZE:
        return size
    if isinstance(size, Size):
        check_device(name, size.value, device)
    elif size is None:
        size = limit
    elif type(size) is not int and not isinstance(size, torch.SymInt):
        try:
            size = operator.index(size)
        except TypeError:
            raise TypeError(f"{name} must be an int or a Size, not {size!r}") from None
    most = capacity(size)
    if not least <= most <= min(limit, MAX_SIZE):
        stated = f"has the capacity {most}" if isinstance(size, Size) else f"is {most}"
        bound = f"{source} allows" if limit <= MAX_SIZE else "the kernels allow"
        raise ValueError(f"{name} {stated}, but {bound} {least} to {min(limit, MAX_SIZE)}")
    return size


def check_scalar(name: str, value: float | Tensor, device: torch.device) -> float | Tensor:
    """A Python number, or one float32 that the kernels will read on the device."""
    if not isinstance(value, Tensor):
        return float(value)
    check_device(name, value, device)
    if value.dtype != torch.float32 or value.numel() != 1:
        raise TypeError(
            f"{name} must be a number or one float32, not {value.numel()} of {value.dtype}"
        )
    if value.requires_grad:
        raise ValueError(f"{name} gets no gradient, so it must not require one")
    return value


def leading(x: Tensor, dim: int, size: SizeLike) -> Tensor:
    """`x` cut to a size's capacity. An input that fits already gets no autograd node."""
    length = capacity(size)
    return x if x.size(dim) == length else x.narrow(dim, 0, length)


def active_input(
    name: str, x: Tensor, rows: SizeLike | None, width: SizeLike | None, width_name: str = "width"
) -> tuple[Tensor, SizeLike, SizeLike, tuple[int, ...]]:
    """An input as a matrix cut to its sizes, the sizes, and the result's leading dimensions."""
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least 1 dimension, not 0")
    if rows is not None:
        check_dims(f"{name}, when its rows are given,", x, 2)
    width = check_size(width_name, width, x.size(-1), f"{name}'s last dimension", x.device)
    batch_shape = x.shape[:-1]
    x = leading(x, -1, width)
    if x.dim() != 2:
        x = x.flatten(0, -2) if x.dim() > 2 else x[None]
    rows = check_size("rows", rows, x.size(0), f"{name}'s first dimension", x.device)
    shape = (capacity(rows),) if len(batch_shape) == 1 else batch_shape
    return leading(x, 0, rows), rows, width, shape


def with_batch_shape(out: Tensor, batch_shape: tuple[int, ...]) -> Tensor:
    return out if len(batch_shape) == 1 else out.reshape(*batch_shape, out.size(-1))


def needs_grad(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)


def is_readable(x: Tensor) -> bool:
    """Whether its values are to be had without waiting for a GPU, or breaking a graph."""
    return x.is_cpu and not torch.compiler.is_compiling()
