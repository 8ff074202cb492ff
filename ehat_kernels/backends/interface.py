"""What an op hands to a back end.

Ops check their arguments and allocate every output, with a last stride of 1. Activations arrive
as matrices at the capacity of their sizes; weights arrive whole. Inputs may have any strides.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..size import SizeLike

ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu")  # kernels receive the index
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in csrc
UNLIMITED = 2**30  # the longest sequence, and the reach of a query that sees all of it
IGNORED_LABEL = -100


class Dropout(NamedTuple):
    """The mask is a hash of `seed + counter` and an element's place."""

    rate: float | Tensor
    seed: int
    counter: Tensor | None


class LinearSpec(NamedTuple):
    rows: SizeLike
    in_features: SizeLike
    out_features: SizeLike
    dtype: torch.dtype  # of the output and of the products' operands
    activation: str | None = None


class AttentionSpec(NamedTuple):
    """Tensors are [batch, length, width]. A packed batch is [1, rows, width], with offsets."""

    heads: SizeLike
    width: SizeLike
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    key_length: SizeLike
    key_mask: Tensor | None  # contiguous, with the keys' first two dimensions
    reach_back: int
    reach_ahead: int
    scale: float | Tensor | None
    dropout: Dropout | None


class NormSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    eps: float
    dropout: Dropout | None
    dtype: torch.dtype  # of the output


class EmbeddingSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    padding_idx: int | None


class CrossEntropySpec(NamedTuple):
    rows: SizeLike
    smoothing: float
    with_grad: bool


class AdamWSpec(NamedTuple):
    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    active_only: bool
    grad_scale: Tensor | None
    found_inf: Tensor | None


class AdamWSlot(NamedTuple):
    """One parameter's contiguous tensors. `step` already counts the update to be made."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


class Kernels(Protocol):
    """Linear calls take up to three weights that share an input. Parameter gradients are filled
    whole, with zeros outside the active block."""

    def linear_forward(
        self,
        spec: LinearSpec,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outs: Sequence[Tensor],
        slope: Tensor | None,
    ) -> None:
        """outs[i] = activation(x @ weights[i].T + biases[i]); `slope` gets the derivative."""

    def linear_input_grad(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        x_grad: Tensor,
        multiplier: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        """x_grad = sum(grads[i] @ weights[i]) * multiplier + addend"""

    def linear_parameter_grads(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        x: Tensor,
        weight_grads: Sequence[Tensor],
        bias_grads: Sequence[Tensor | None],
        add_to_weights: bool = False,
    ) -> None:
        """With `add_to_weights`, the weights' gradients are added to what the buffers hold."""

    def attention_forward(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
    ) -> None:
        """`stats` is [heads, 2, all queries]: the largest score, and 1 / the softmax's sum."""

    def attention_backward(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        qkv_grads: Sequence[Tensor],
    ) -> None: ...

    def layer_norm_forward(
        self,
        spec: NormSpec,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        total: Tensor | None,
        out: Tensor,
    ) -> None:
        """`total` gets dropout(x) + residual, and `out` its norm."""

    def layer_norm_backward(
        self,
        spec: NormSpec,
        grad: Tensor,
        total: Tensor,
        weight: Tensor | None,
        input_grads: tuple[Tensor, Tensor | None],
        parameter_grads: tuple[Tensor | None, Tensor | None],
    ) -> None:
        """Fills the gradients of (x, residual) and of (weight, bias)."""

    def embedding_forward(
        self, spec: EmbeddingSpec, ids: Tensor, weight: Tensor, out: Tensor
    ) -> None: ...

    def embedding_backward(
        self, spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor
    ) -> None: ...

    def dropout(self, dropout: Dropout, x: Tensor, out: Tensor) -> None: ...

    def cross_entropy(
        self, spec: CrossEntropySpec, logits: Tensor, labels: Tensor, losses: Tensor
    ) -> None:
        """Fills each row's loss, and may replace the logits by their gradient. All contiguous."""

    def adamw(self, spec: AdamWSpec, slots: Sequence[AdamWSlot]) -> None: ...
