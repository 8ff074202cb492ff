"""The end that both sublayers share: an output projection, then optionally an `AddNorm`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Kernels, LinearSpec, NormSpec
from . import layer_norm, linear
from .layer_norm import AddNorm


def norm_parameters(add_norm: AddNorm | None) -> dict[str, Tensor | None]:
    weight, bias = (None, None) if add_norm is None else add_norm[:2]
    return {"the norm's weight": weight, "the norm's bias": bias}


class OutputProjection(NamedTuple):
    """A sublayer's last linear and its norm. The `parameters` are a weight and a bias of each."""

    projection: LinearSpec
    norm: NormSpec | None

    @classmethod
    def of(cls, projection: LinearSpec, add_norm: AddNorm | None, x: Tensor) -> "OutputProjection":
        if add_norm is None:
            return cls(projection, None)
        dtype = torch.promote_types(x.dtype, projection.dtype)
        sizes = projection.rows, projection.out_features
        return cls(projection, layer_norm.make_spec(add_norm, *sizes, dtype, x.device))

    def composed(self, x: Tensor, inner: Tensor, parameters: Sequence[Tensor | None]) -> Tensor:
        out = linear.operator(self.projection, inner, *parameters[:2])
        if self.norm is None:
            return out
        return layer_norm.operator(self.norm, out, x, *parameters[2:])

    def forward(
        self,
        kernels: Kernels,
        x: Tensor,
        inner: Tensor,
        parameters: Sequence[Tensor],
        for_backward: bool,
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """The sublayer's output, and the three tensors that `backward` needs."""
        weight, bias, gain, shift = parameters
        (out,), _, operands = linear.forward_pass(
            kernels, self.projection, inner, [weight], [bias], for_backward
        )
        if self.norm is None:
            return out, (None, *operands)
        out, total = layer_norm.forward_pass(kernels, self.norm, out, x, gain, shift, for_backward)
        return out, (total, *operands)

    def backward(
        self,
        kernels: Kernels,
        grad: Tensor,
        saved: Sequence[Tensor],
        parameters: Sequence[Tensor],
        x_grad_dtype: torch.dtype | None,
        slope: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, ...]]:
        """The gradients of `inner` (through `slope`), of the residual and of the parameters."""
        (weight, bias, gain, shift), spec = parameters, self.projection
        residual_grad = gain_grad = shift_grad = None
        if self.norm is not None:
            grad, residual_grad, gain_grad, shift_grad = layer_norm.backward_pass(
                kernels, self.norm, grad, saved[0], gain, shift, spec.dtype, x_grad_dtype
            )
        inner_grad, (weight_grad,), (bias_grad,) = linear.backward_pass(
            kernels, spec, [grad], saved[1:], [weight], [bias], spec.dtype, slope=slope
        )
        assert inner_grad is not None
        return inner_grad, residual_grad, (weight_grad, bias_grad, gain_grad, shift_grad)
