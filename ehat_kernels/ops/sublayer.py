"""The end that both sublayers share: an output projection, then optionally an `AddNorm`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..backends.interface import Kernels, LinearSpec, NormSpec
from . import layer_norm, linear
from .layer_norm import AddNorm


def norm_parameters(add_norm: AddNorm | None) -> dict[str, Tensor | None]:
    weight, bias = (None, None) if add_norm is None else add_norm[:2]
    return {"the norm's weight": weight, "the norm's bias": bias}


class Ending(NamedTuple):
    """Its `parameters` are the projection's weight and bias, then the norm's."""

    projection: LinearSpec
    norm: NormSpec | None

    @classmethod
    def plan(cls, projection: LinearSpec, add_norm: AddNorm | None, x: Tensor) -> "Ending":
        if add_norm is None:
            return cls(projection, None)
        dtype = torch.promote_types(x.dtype, projection.dtype)
        sizes = projection.rows, projection.out_features
        return cls(projection, layer_norm.make_spec(add_norm, *sizes, dtype, x.device))

    def reference(self, x: Tensor, inner: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        out = reference.linear(self.projection, inner, *parameters[:2])
        if self.norm is None:
            return out
        return reference.layer_norm(self.norm, out, x, *parameters[2:])

    def forward(
        self,
        kernels: Kernels,
        x: Tensor,
        inner: Tensor,
        parameters: Sequence[Tensor],
        for_backward: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The sublayer's output, and the norm's input."""
        weight, bias, gain, shift = parameters
        (out,), _ = linear.forward_pass(kernels, self.projection, inner, [weight], [bias])
        if self.norm is None:
            return out, None
        return layer_norm.forward_pass(kernels, self.norm, out, x, gain, shift, for_backward)

    def backward(
        self,
        kernels: Kernels,
        grad: Tensor,
        x: Tensor,
        inner: Tensor,
        total: Tensor,
        parameters: Sequence[Tensor],
        slope: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, ...]]:
        """The gradients of `inner` (times `slope`), of the residual and of the parameters."""
        weight, bias, gain, shift = parameters
        residual_grad = gain_grad = shift_grad = None
        if self.norm is not None:
            grad, residual_grad, gain_grad, shift_grad = layer_norm.backward_pass(
                kernels, self.norm, grad, total, gain, shift, self.projection.dtype, x.dtype
            )
        inner_grad, (weight_grad,), (bias_grad,) = linear.backward_pass(
            kernels, self.projection, [grad], inner, [weight], [bias], multiplier=slope
        )
        assert inner_grad is not None
        return inner_grad, residual_grad, (weight_grad, bias_grad, gain_grad, shift_grad)
