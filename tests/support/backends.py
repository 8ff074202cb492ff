"""The back ends that this machine can test."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels import Size, backends
from ehat_kernels.backends.cpu import INSTRUCTION_SETS
from ehat_kernels.backends.library import LibraryKernels
from ehat_kernels.backends.library.abilities import Abilities
from ehat_kernels.backends.library.operators import TorchOperators
from ehat_kernels.check.compare import compare

from .stand_ins import register_on_the_cpu

HAS_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

register_on_the_cpu()


class Backend(NamedTuple):
    name: str
    device: str
    stand_ins: bool = False  # the library takes its GPU paths, on the CPU

    @property
    def is_gpu(self):
        return self.device == "cuda" or self.stand_ins

    @contextmanager
    def chosen(self):
        with ek.use_backend(self.name), ExitStack() as stack:
            if self.stand_ins:
                kernels = LibraryKernels(TorchOperators(), Abilities(True, True, True))
                select = backends.select
                stack.enter_context(
                    mock.patch.object(backends, "select", lambda *a: select(*a) and kernels)
                )
            yield self

    @property
    def is_interpreted(self):
        return self[:2] == ("triton", "cpu")

    def randn(self, *shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def size(self, value, capacity, multiple=1):
        return Size(self.tensor(value, torch.int32), capacity, multiple)

    def compare(self, op, autocast=None, **inputs):
        return compare(op, inputs, self.name, autocast)


def _param(name, device="cpu", marks=(), stand_ins=False):
    marks = [*marks, pytest.mark.gpu] if device == "cuda" else marks
    suffix = "-gpu" if name.startswith("library") and (stand_ins or device == "cuda") else ""
    backend = Backend(name, device, stand_ins)
    return pytest.param(backend, id=name.replace(":", "-") + suffix, marks=marks)


needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
TRITON = _param("triton", "cuda" if HAS_GPU else "cpu", [needs_triton])
CUDA = (
    [_param("cuda", "cuda", [needs_triton])] if HAS_GPU and find_spec("ehat_kernels._cuda") else []
)
LIBRARY = [
    _param("library"),
    _param("library:torch", "cuda" if HAS_GPU else "cpu", (), not HAS_GPU),
]
if HAS_GPU:
    LIBRARY.append(_param("library", "cuda"))
KERNEL_BACKENDS = [*(_param(f"cpu:{name}") for name in INSTRUCTION_SETS), TRITON, *CUDA, *LIBRARY]
ALL_BACKENDS = [_param("torch"), *KERNEL_BACKENDS]
FAMILIES = [_param("torch"), _param("cpu"), TRITON, LIBRARY[-HAS_GPU]]


def poison_outside(x, *block):
    """A copy of `x` with NaN everywhere but in its leading block."""
    inside = tuple(map(slice, block))
    poisoned = torch.full_like(x, torch.nan)
    poisoned[inside] = x[inside]
    return poisoned


def is_zero_outside(x, *block):
    x = x.clone()
    x[tuple(map(slice, block))] = 0
    return bool((x == 0).all())


def restride(x, layout):
    """The same values under other strides, with NaN in the gaps."""
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "stepped":
        return x.new_full([2 * n for n in x.shape], torch.nan)[
            (slice(0, None, 2),) * x.dim()
        ].copy_(x)
    if layout == "offset":
        return x.new_full([n + 3 for n in x.shape], torch.nan)[(slice(1, -2),) * x.dim()].copy_(x)
    return x


LAYOUTS = ["contiguous", "transposed", "stepped", "offset"]
