"""Dropout whose mask is recomputed from a seed instead of stored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import Dropout, Kernels
from ..memory import empty_like
from .base.autograd import Context, keep, opaque_backward, traceable
from .base.checks import active_input, check_scalar, compute_dtype, with_batch_shape
from .base.registering import Flags, Kept, Operator, Tensors

_SEEDS = 2**61


@traceable
def dropout(x: Tensor, rate: float | Tensor) -> Tensor:
    """`F.dropout(x, rate)`, with a rate that may be a float32 on the device."""
    compute_dtype({"x": x})
    kernels = backends.select(x.device, x.dtype)
    spec = draw(rate, x.device)
    if spec is None:
        return x
    x, _, _, batch_shape = active_input("x", x, None, None)
    out = _operator(_Spec(spec), x) if kernels is None else _Dropout.apply(kernels, spec, x)
    return with_batch_shape(out, batch_shape)


def draw(rate: float | Tensor, device: torch.device) -> Dropout | None:
    """A fresh mask, which follows `torch.manual_seed` and differs between ranks."""
    rate = check_scalar("dropout", rate, device)
    is_off = not isinstance(rate, Tensor) and rate == 0
    return None if is_off else draw_each([rate], device)[0]


def draw_each(rates: Sequence[float | Tensor], device: torch.device) -> list[Dropout]:
    """The masks that `draw` would give in turn, for rates other than 0."""
    if not rates:
        return []
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    offset = torch.distributed.get_rank() * 0x9E3779B97F4A7C15 if distributed else 0
    on_host = [host.check_rate(rate) for rate in rates if not isinstance(rate, Tensor)]
    is_graph = torch.compiler.is_compiling() or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )
    # The high bit makes every seed a 64-bit argument, so that Triton compiles one variant.
    if is_graph or len(on_host) < len(rates):
        # A graph would replay a seed from the host for ever. Torch advances these.
        seed = offset % _SEEDS + _SEEDS
        return [Dropout(rate, seed, torch.randint(_SEEDS, (), device=device)) for rate in rates]
    seeds = torch.randint(_SEEDS, (len(rates),), device="cpu").tolist()
    pairs = zip(on_host, seeds, strict=True)
    return [Dropout(float(rate), (offset + seed) % _SEEDS + _SEEDS, None) for rate, seed in pairs]


def _apply(kernels: Kernels, spec: Dropout, x: Tensor) -> Tensor:
    out = empty_like(x)
    kernels.dropout(spec, x, out)
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, kernels: Kernels, spec: Dropout, x: Tensor) -> Tensor:
        keep(ctx, kernels, spec)
        return _apply(kernels, spec, x)

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec = ctx.call
        return None, None, _apply(kernels, spec, grad)


class _Spec(NamedTuple):
    dropout: Dropout


_Inputs = tuple[Tensor]


class _Operator(Operator[_Spec, _Inputs]):
    def reference(self, spec: _Spec, inputs: _Inputs) -> Tensor:
        return reference.dropout(spec.dropout, *inputs)

    def forward(self, kernels: Kernels, spec: _Spec, wanted: Flags, inputs: _Inputs) -> Tensors:
        return [_apply(kernels, spec.dropout, *inputs)]

    def backward(
        self, kernels: Kernels, spec: _Spec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        return [_apply(kernels, spec.dropout, grad)]


_operator = _Operator("dropout", "Tensor x", _Spec)
