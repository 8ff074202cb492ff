"""What `auto` runs on processors with AMX, whose tile units beat any AVX-512 kernel.

bf16 products of at least `MIN_ROWS` rows go to torch's matmul, at the price of a bf16 copy of the
weight slice. Everything else stays with the C++ kernels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu import CpuKernels, linear_sizes, zero_outside
from .interface import LinearSpec
from .reference import ACTIVATION_FUNCTIONS

MIN_ROWS = 16  # the height of an AMX tile


def has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported() and torch.backends.mkldnn.is_available())


def _suits_amx(spec: LinearSpec) -> bool:
    return spec.dtype == torch.bfloat16 and linear_sizes(spec)[0] >= MIN_ROWS


class AmxKernels(CpuKernels):
    def linear_forward(
        self,
        spec: LinearSpec,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outs: Sequence[Tensor],
        slope: Tensor | None,
    ) -> None:
        if not _suits_amx(spec):
            return super().linear_forward(spec, x, weights, biases, outs, slope)
        m, n, k = linear_sizes(spec)
        x = x[:m, :k].bfloat16()
        for weight, bias, out in zip(weights, biases, outs, strict=True):
            y = F.linear(
                x, weight[:n, :k].bfloat16(), None if bias is None else bias[:n].bfloat16()
            )
            if spec.activation is not None:
                with torch.enable_grad():
                    before = y.detach().requires_grad_(slope is not None)
                    y = ACTIVATION_FUNCTIONS[spec.activation](before)
                if slope is not None:
                    slope[:m, :n] = torch.autograd.grad(y, before, torch.ones_like(y))[0]
            out[:m, :n] = y

    def linear_input_grad(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        x_grad: Tensor,
        multiplier: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        if not _suits_amx(spec):
            return super().linear_input_grad(spec, grads, weights, x_grad, multiplier, addend)
        m, n, k = linear_sizes(spec)
        total = x_grad[:m, :k].zero_()
        for grad, weight in zip(grads, weights, strict=True):
            total += grad[:m, :n] @ weight[:n, :k].bfloat16()
        if multiplier is not None:
            total *= multiplier[:m, :k]
        if addend is not None:
            total += addend[:m, :k]

    def linear_parameter_grads(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        x: Tensor,
        weight_grads: Sequence[Tensor],
        bias_grads: Sequence[Tensor | None],
        add_to_weights: bool = False,
    ) -> None:
        if not _suits_amx(spec):
            return super().linear_parameter_grads(
                spec, grads, x, weight_grads, bias_grads, add_to_weights
            )
        m, n, k = linear_sizes(spec)
        x = x[:m, :k].bfloat16()
        for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
            block = grad[:m, :n].T @ x
            weight_grad[:n, :k] = weight_grad[:n, :k] + block if add_to_weights else block
            if bias_grad is not None:
                bias_grad[:n] = grad[:m, :n].sum(0)
            zero_outside(weight_grad, n, k)
            zero_outside(bias_grad, n)
