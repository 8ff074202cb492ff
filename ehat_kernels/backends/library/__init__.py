"""The `library` back end: torch's matmul and fused attention, with sizes on the host.

On a GPU those are cuBLAS and flash attention, and on a processor with AMX its tile units. All other
ops stay with eHAT's own kernels for the device.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...size import Size, capacity
from .. import host
from ..interface import AttentionSpec, Kernels, LinearSpec
from . import attention, linear
from .abilities import Abilities
from .operators import TorchOperators

# In multiply-adds, where by estimate an H100's time passes the host's. `ehat tune` measures them.
_LARGE_PRODUCT, _LARGE_ATTENTION = 2**32, 2**29
_FEW_ROWS = 64  # as in a decoding step, for which Triton has too few tiles
_TAPES_GAIN = 4

# The ops that are no matmul or attention, and so stay with the native kernels.
_DELEGATED = [name for name in vars(TorchOperators) if not name.startswith("_")]
_DELEGATED += ["add", "adamw_zeroes_grads"]


class LibraryKernels(Kernels):
    """Torch's matmul and attention, with the `native` kernels for all other ops.

    It takes every product, and so waits for a GPU to read any `Size`.
    """

    casts_biases = True

    def __init__(self, native: Kernels, abilities: Abilities) -> None:
        self._native, self._abilities, self.is_for_gpu = native, abilities, abilities.is_gpu
        vars(self).update(
            {name: getattr(native, name) for name in _DELEGATED},
            linear_forward=partial(linear.forward, abilities),
            linear_input_grad=partial(linear.input_grad, abilities),
            linear_parameter_grads=partial(linear.parameter_grads, abilities),
        )

    def without_library(self) -> Kernels:
        return self._native

    def linear_operands(
        self, spec: LinearSpec, x: Tensor, weights: Sequence[Tensor], for_backward: bool
    ) -> Sequence[Tensor]:
        if self._native.is_for_gpu:  # one launch, where torch would take one for each
            return self._native.linear_operands(spec, x, weights, True)
        return linear.operands(spec, x, weights)

    def through_activation(self, spec: LinearSpec, grad: Tensor, slope: Tensor) -> Tensor:
        return linear.through_activation(spec.activation, grad, slope, torch.empty_like(slope))

    def attend(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], has_gaps: bool, for_backward: bool
    ) -> tuple[Tensor, Tensor]:
        return attention.forward(self._abilities, spec, qkv, for_backward)

    def attend_backward(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        has_gaps: bool,
    ) -> Sequence[Tensor]:
        return attention.backward(self._abilities, spec, qkv, stats, grad)


class GpuAuto(LibraryKernels):
    """`auto` on a GPU. The library takes the calls that keep the card busy, unless it would have
    to wait for something that only the device knows. In smaller ones the host sets the pace, and
    eHAT's kernels take half as many launches."""

    casts_biases, has_tapes = False, True

    def __init__(self, native: Kernels, abilities: Abilities) -> None:
        from ..triton.tiles import tuned  # Triton is optional, but eHAT's GPU kernels need it

        super().__init__(native, abilities)
        card = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        thresholds = tuned(torch.device(card)).thresholds
        self._large_product = thresholds.get("product", _LARGE_PRODUCT)
        self._large_attention = thresholds.get("attention", _LARGE_ATTENTION)

    def for_tape(self, spec: LinearSpec) -> Kernels | None:
        """Without a tape a layer takes the host several times as long, so the library must have
        that much more to gain."""
        smaller = spec._replace(rows=capacity(spec.rows) // _TAPES_GAIN)
        return self._native if self.for_product(smaller, True) is self._native else None

    def for_product(self, spec: LinearSpec, for_backward: bool) -> Kernels:
        m, k, n, dtype = spec[:4]
        if type(m) is not int or type(k) is not int or type(n) is not int:
            return self._native
        if m <= _FEW_ROWS and not for_backward:
            return self if m > self._native.streamed_rows else self._native
        return self if m * n * k >= self._large_product or dtype == torch.float32 else self._native

    def for_attention(self, spec: AttentionSpec, q: Tensor) -> Kernels:
        keys = spec.key_length if spec.lengths is None else spec.lengths[1].longest
        suits = (
            type(keys) is int
            and (q.numel() * keys >= self._large_attention or q.dtype == torch.float32)
            and type(spec.heads) is type(spec.width) is type(spec.key_length) is int
            and not isinstance(spec.key_heads, Size)
            and (q.size(1) > 1 if spec.query_offsets is None else spec.lengths is not None)
            and (spec.dropout is None or spec.dropout.counter is None)
            and not isinstance(spec.scale, Tensor)
            and (spec.bias is None or host.must_repeat_exactly())  # it would store all scores
        )
        return self if suits else self._native
