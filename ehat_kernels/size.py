"""`Size`, a size that lives on the device, and functions for it or a plain `int`."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Size:
    """A size that the kernels read from device memory, so that changing it changes no launch.

    `value` is one `int32` between 0 and `capacity`, and a multiple of `multiple`. Outputs are
    allocated at capacity. Activations and their gradients beyond the value are undefined; weight
    gradients there are zero. The value must not change between a forward and its backward.
    """

    value: Tensor
    capacity: int
    multiple: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.value, Tensor) or self.value.dtype != torch.int32:
            kind = getattr(self.value, "dtype", type(self.value).__name__)
            raise TypeError(f"a Size's value must be a torch.int32 tensor, not {kind}")
        if self.value.numel() != 1:
            raise ValueError(f"a Size's value must have 1 element, not {self.value.numel()}")
        if not isinstance(self.capacity, int | torch.SymInt) or not isinstance(self.multiple, int):
            raise TypeError(
                f"a Size's capacity and multiple must be ints, not {self.capacity!r} "
                f"and {self.multiple!r}"
            )
        if self.multiple < 1 or self.capacity < 0 or self.capacity % self.multiple:
            raise ValueError(
                f"a Size's capacity ({self.capacity}) must be at least 0 and a multiple of its "
                f"positive multiple ({self.multiple})"
            )


SizeLike = int | Size


def capacity(size: SizeLike) -> int:
    return size.capacity if isinstance(size, Size) else size


def read(size: SizeLike) -> int:
    """The size on the host. This waits for the device, so GPU back ends never call it."""
    if not isinstance(size, Size):
        return size
    value = int(size.value)
    if not 0 <= value <= size.capacity:
        raise ValueError(f"a Size holds {value}, outside 0 to its capacity of {size.capacity}")
    if value % size.multiple:
        raise ValueError(f"a Size holds {value}, which is not a multiple of {size.multiple}")
    return value
