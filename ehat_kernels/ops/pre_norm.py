"""A pre-norm sublayer, which normalises its input, and adds its result to it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Kernels, LinearSpec, NormSpec
from ..size import SizeLike
from . import layer_norm
from .layer_norm import AddNorm


class PreNorm(NamedTuple):
    """Makes a sublayer `f` give `x + f(norm(x))`. The norm has no bias. Its output is not kept for
    the backward pass, which computes it again. `full_width` is that of `sliced_rms_norm`."""

    weight: Tensor
    eps: float = 1e-6
    is_rms: bool = True
    full_width: int | None = None


def gain_of(norm: PreNorm | None) -> Tensor | None:
    return None if norm is None else norm.weight


def make_spec(norm: PreNorm | None, rows: SizeLike, width: SizeLike, x: Tensor) -> NormSpec | None:
    if norm is None:
        return None
    plain = AddNorm(norm.weight, None, norm.eps)
    return layer_norm.make_spec(plain, rows, width, x.dtype, x.device, norm.is_rms, norm.full_width)


def normed(kernels: Kernels, spec: NormSpec | None, x: Tensor, gain: Tensor | None) -> Tensor:
    if spec is None:
        return x
    return layer_norm.forward_pass(kernels, spec, x, None, gain, None, for_backward=False)[0]


def added(out: Tensor, x: Tensor) -> Tensor:
    return out.add_(x) if torch.promote_types(out.dtype, x.dtype) == out.dtype else out + x


def operands_again(
    kernels: Kernels, spec: LinearSpec, norm_out: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Around the norm's output. The `weights` are operands already."""
    return kernels.for_product(spec, True).linear_operands(spec, norm_out, weights, True)


def backward_pass(
    kernels: Kernels, spec: NormSpec, norm_grad: Tensor, grad: Tensor, x: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and the gain, from those of the norm's output and of the sublayer's."""
    x_grad, _, gain_grad, _ = layer_norm.backward_pass(
        kernels, spec, norm_grad, x, gain, None, x.dtype, None
    )
    return x_grad.add_(grad), gain_grad
