"""What an op hands to a back end.

Ops check their arguments and allocate every output, with a last stride of 1. Activations arrive
as matrices at the capacity of their sizes; weights arrive whole. Inputs may have any strides.
"""

from collections.abc import Sequence
from operator import index
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..memory import empty, empty_like
from ..offsets import Offsets
from ..size import SizeLike, capacity

ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu", "silu")  # kernels receive the index
UNLIMITED = 2**30  # the longest sequence, and the reach of a query that sees all of it
IGNORED_LABEL = -100
Hint = Annotated[int | None, "picks a faster kernel, and changes no result"]


class Dropout(NamedTuple):
    """A dropout's rate and seed. The mask is a hash of `seed + counter` and an element's place."""

    rate: float | Tensor
    seed: int
    counter: Tensor | None


class LinearSpec(NamedTuple):
    """One call of a linear layer, on the leading [out_features, in_features] of its weight."""

    rows: SizeLike
    in_features: SizeLike
    out_features: SizeLike
    dtype: torch.dtype  # of the output and of the products' operands
    activation: str | None = None
    input_activation: str | None = None  # the one that made x, in an FFN's second linear


class Bias(NamedTuple):
    """A bias on attention's scores. `values` is [sequences, heads, queries, keys], where 1 stands
    for all. A relative one has a single row, whose middle is for a query's own position."""

    values: Tensor
    is_relative: bool


class AttentionSpec(NamedTuple):
    """One call of attention on [batch, length, width], or [1, rows, width] with offsets."""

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
    lengths: tuple[Offsets, Offsets] | None = None  # both offsets again, if the host knows them
    bias: Bias | None = None
    key_heads: SizeLike | None = None  # if groups of adjacent heads share their keys and values
    head_size: Hint = None  # if the host knows it, although `heads` and `width` are device data


def reaches(causal: bool, window: int | None) -> tuple[int, int]:
    """How far back and how far ahead a query sees."""
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    reach = UNLIMITED if window is None else min(index(window) - 1, UNLIMITED)
    return reach, 0 if causal else reach


class NormSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    eps: float
    dropout: Dropout | None
    dtype: torch.dtype  # of the output
    is_rms: bool = False
    full_width: int = 0  # if given, the output is scaled by the root of this over the width


class AddSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    dropout: Dropout | None = None


class RotarySpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    backwards: bool = False


class GateSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    activation: str | None


class EmbeddingSpec(NamedTuple):
    rows: SizeLike
    width: SizeLike
    padding_idx: int | None


class CrossEntropySpec(NamedTuple):
    rows: SizeLike
    smoothing: float
    with_grad: bool


class DivergenceSpec(NamedTuple):
    rows: SizeLike
    temperature: float
    with_grad: bool


class AdamWSpec(NamedTuple):
    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    active_only: bool
    grad_scale: Tensor | None
    found_inf: Tensor | None
    zero_grads: bool = False


class AdamWTensors(NamedTuple):
    """What AdamW updates, for parameters of one device and dtype. All are contiguous."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]


class Kernels:
    """The interface of a back end: the forward and backward passes of every op.

    Linear calls take up to three weights that share an input. Parameter gradients are filled whole,
    with zeros outside the active block.
    """

    is_for_gpu = False
    streamed_rows = 0  # a GPU's linear calls of up to this many only stream the weight
    casts_biases = False  # its products take them in their own dtype
    has_tapes = False  # `for_tape` may give some kernels
    adamw_zeroes_grads = False  # where its spec asks, which otherwise takes a pass of its own
    for_plans: object = None  # the C++ kernels, where a launch plan may call them instead

    def check_device(self, device: torch.device) -> None:
        """Raises `LookupError` if the kernels cannot run on this very device."""

    def for_product(self, spec: LinearSpec, for_backward: bool) -> "Kernels":
        """The kernels for a linear call's passes. The choice must not tell inputs from outputs,
        since an FFN's two linears share their `slope`."""
        return self

    def for_attention(self, spec: AttentionSpec, q: Tensor) -> "Kernels":
        return self

    def for_tape(self, spec: LinearSpec) -> "Kernels | None":
        """The kernels whose launches a layer with this largest product replays, if any."""
        return None

    def without_library(self) -> "Kernels":
        """These kernels without torch's attention, whose saved tensors a compiler cannot know."""
        return self

    def linear_operands(
        self, spec: LinearSpec, x: Tensor, weights: Sequence[Tensor], for_backward: bool
    ) -> Sequence[Tensor]:
        """`x` and the weights as the three products take them: themselves, or copies in the spec's
        dtype. A copy has the whole shape, but only its active block is filled."""
        return x, *weights

    def linear_forward(
        self,
        spec: LinearSpec,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outs: Sequence[Tensor],
        slope: Tensor | None,
    ) -> None:
        """outs[i] = activation(x @ weights[i].T + biases[i]). `slope` gets what the back end needs
        to take a gradient through the activation: by default, the derivative."""
        raise NotImplementedError

    def through_activation(self, spec: LinearSpec, grad: Tensor, slope: Tensor) -> Tensor:
        return grad * slope

    def linear_input_grad(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        x_grad: Tensor,
        slope: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        """x_grad = sum(grads[i] @ weights[i]), through the `slope` of x's activation or else plus
        `addend`."""
        raise NotImplementedError

    def empty_weight_grad(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Allocates a weight's gradient, for `linear_parameter_grads` to fill."""
        return empty_like(weight, dtype)

    def linear_parameter_grads(
        self,
        spec: LinearSpec,
        grads: Sequence[Tensor],
        x: Tensor,
        weight_grads: Sequence[Tensor],
        bias_grads: Sequence[Tensor | None],
        add_to_weights: bool = False,
    ) -> None:
        """With `add_to_weights`, the weights' gradients are added to what the buffers hold. For a
        GPU, those may then be transposed views."""
        raise NotImplementedError

    def attend(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], has_gaps: bool, for_backward: bool
    ) -> tuple[Tensor, Tensor]:
        """The output, and what backward needs of the softmax. `has_gaps` says that there may be
        rows after the last sequence, which must be zero."""
        q = qkv[0]
        out = empty_like(q).zero_() if has_gaps else empty_like(q)
        stats = empty((capacity(spec.heads), 2, q.size(0) * q.size(1)), torch.float32, q.device)
        self.attention_forward(spec, qkv, out, stats)
        return out, stats

    def attend_backward(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        has_gaps: bool,
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v, and then that of a bias which requires one."""
        grads = [empty_like(x).zero_() if has_gaps else empty_like(x) for x in qkv]
        if spec.bias is None or not spec.bias.values.requires_grad:
            self.attention_backward(spec, qkv, out, stats, grad, grads, None)
            return grads
        (values, is_relative), offsets = spec.bias, spec.query_offsets
        each = values.shape[2:] if is_relative else (out.size(1), qkv[1].size(1))
        sequences = len(out) if offsets is None else len(offsets) - 1
        parts = values.new_zeros(sequences, capacity(spec.heads), *each)
        self.attention_backward(spec, qkv, out, stats, grad, grads, parts)
        return [*grads, parts.sum_to_size(values.shape)]

    def attention_forward(
        self, spec: AttentionSpec, qkv: Sequence[Tensor], out: Tensor, stats: Tensor
    ) -> None:
        """`stats` is [heads, 2, all queries]: the largest score, and 1 / the softmax's sum."""
        raise NotImplementedError

    def attention_backward(
        self,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        qkv_grads: Sequence[Tensor],
        bias_grad: Tensor | None,
    ) -> None:
        """`bias_grad` is contiguous and zero, with a part for each sequence and head."""
        raise NotImplementedError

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
        raise NotImplementedError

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
        raise NotImplementedError

    def embedding_forward(
        self, spec: EmbeddingSpec, ids: Tensor, weight: Tensor, out: Tensor
    ) -> None:
        raise NotImplementedError

    def embedding_backward(
        self, spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor
    ) -> None:
        raise NotImplementedError

    def dropout(self, dropout: Dropout, x: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def add(self, spec: AddSpec, x: Tensor | None, change: Tensor, out: Tensor) -> None:
        """out = x + dropout(change), in any dtypes. `out` may be `change`."""
        if spec.dropout is not None:
            is_result = x is None and out.dtype == change.dtype
            self.dropout(spec.dropout, change, change := out if is_result else empty_like(change))
        if x is not None:
            self._sum(x, change, out)
        elif change is not out:
            out.copy_(change)

    def _sum(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        torch.add(a, b, out=out)

    def cross_entropy(
        self, spec: CrossEntropySpec, logits: Tensor, labels: Tensor, losses: Tensor
    ) -> None:
        """Fills each row's loss, and may replace the logits by their gradient. All are contiguous,
        except that a GPU's rows of logits may be padded with zeros, which stay."""
        raise NotImplementedError

    def divergence(
        self,
        spec: DivergenceSpec,
        logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor,
        losses: Tensor,
    ) -> None:
        """Fills each row's KL divergence, times the temperature's square, and may replace
        `teacher_logits` by the logits' gradient. Both are laid out as for `cross_entropy`."""
        raise NotImplementedError

    def rotary(self, spec: RotarySpec, x: Tensor, cos_sin: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def gate(
        self, spec: GateSpec, gate: Tensor, up: Tensor, product: Tensor, grads: Sequence[Tensor]
    ) -> None:
        """Fills the product. If there are `grads`, the first is the product's, and the others
        receive those of `gate` and `up`. All are contiguous."""
        raise NotImplementedError

    def adamw(self, spec: AdamWSpec, tensors: AdamWTensors) -> None:
        """Counts the step and makes it, unless the gradient has overflowed."""
        raise NotImplementedError
