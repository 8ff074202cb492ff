"""Self-attention with rotary positions and grouped queries, as one autograd node."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import host
from ..backends.interface import AttentionSpec, Kernels, LinearSpec, NormSpec, RotarySpec
from ..memory import empty_like
from ..offsets import Offsets
from ..size import SizeLike, capacity
from . import attention, layer_norm, linear, pre_norm as pre_norms, rotary
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import active_input, check_dims, check_size, compute_dtype, is_readable
from .pre_norm import PreNorm

_LABELS = ("query ", "key ", "value ", "output ")
_PARTS = slice(0, 1), slice(1, 3)  # of the weights, for the query's and for the keys' linear call


@traceable
def sliced_rotary_attention(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    num_heads: SizeLike,
    num_key_heads: SizeLike,
    *,
    turns: Tensor,
    offsets: Tensor | Offsets,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    dropout: float | Tensor = 0.0,
    pre_norm: PreNorm | None = None,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
) -> Tensor:
    """`attention` between sliced projections: query, key, value and output, in that order.

    `x` is a packed batch whose sequences fill its `rows`. Queries and keys go through `rotary`,
    whose `turns` give the head size.
    """
    biases, gain = linear.check_counts(weights, biases, 4), pre_norms.gain_of(pre_norm)
    named = linear.named_parameters(_LABELS, weights, biases)
    dtype = compute_dtype({"x": x, **named, "the norm's weight": gain})
    check_dims("x", x, 2)
    cos_sin = rotary.checked_cos_sin(turns, x, rows)
    x, rows, width, _ = active_input("x", x, rows, width)
    linears, outer, size = [], ("width", width), cos_sin.size(1)
    for label, weight, bias, heads in zip(
        _LABELS, weights, biases, (num_heads, num_key_heads, num_key_heads), strict=False
    ):
        check_dims(label + "weight", weight, 2)
        inner = "the heads' width", attention.joint_width(heads, size, None, len(weight), x.device)
        out_features = linear.check_block(label, weight, bias, inner, outer)
        linears.append(LinearSpec(rows, width, out_features, dtype))
    joint = linears[0].out_features
    linear.check_block("output ", weights[3], biases[3], outer, ("the heads' width", joint))
    spec = attention.make_spec(
        x.shape[:1],
        x.shape[:1],
        x.device,
        num_heads,
        joint,
        offsets=offsets,
        key_offsets=None,
        key_length=None,
        key_mask=key_mask,
        causal=causal,
        window=window,
        scale=None,
        dropout=dropout,
    )._replace(head_size=size if type(size) is int else None)
    if (
        type(rows) is int
        and (spec.lengths or is_readable(x))
        and not attention.covers(spec, attention.QUERIES, rows)
    ):
        raise ValueError(f"the offsets must end at the last of the {rows} rows")
    key_heads = check_size(
        "num_key_heads", num_key_heads, capacity(num_heads), "num_heads", x.device, 1
    )
    if type(spec.heads) is int and type(key_heads) is int:
        host.check_group(spec.heads, key_heads)
    specs = _Specs(
        pre_norms.make_spec(pre_norm, rows, width, x),
        (linears[0], linears[1]),
        spec if key_heads is num_heads else spec._replace(key_heads=key_heads),
        LinearSpec(rows, joint, width, dtype),
        torch.is_grad_enabled(),
    )
    kernels = backends.select(x.device, dtype)
    if kernels is not None:
        return apply(_RotaryAttention, kernels, specs, cos_sin, x, gain, *weights, *biases)
    norm_out = x if specs.norm is None else layer_norm.operator(specs.norm, x, None, gain, None)
    q, k, v = map(linear.operator, linears, [norm_out] * 3, weights, biases)
    q, k = map(rotary.operator, specs.rotaries(), (q, k), (cos_sin, cos_sin))
    mixed = attention.operator(specs.attention, q[None], k[None], v[None], None)[0]
    out = linear.operator(specs.out, mixed, weights[3], biases[3])
    return out if specs.norm is None else x + out


class _Specs(NamedTuple):
    norm: NormSpec | None
    projections: tuple[LinearSpec, LinearSpec]
    attention: AttentionSpec
    out: LinearSpec
    for_backward: bool

    def rotaries(self, backwards: bool = False) -> list[RotarySpec]:
        return [RotarySpec(spec.rows, spec.out_features, backwards) for spec in self.projections]


def _rotated(
    kernels: Kernels, specs: list[RotarySpec], cos_sin: Tensor, qkv: Sequence[Tensor]
) -> list[Tensor]:
    outs = [*map(empty_like, qkv[:2])]
    for spec, x, out in zip(specs, qkv, outs, strict=False):
        kernels.rotary(spec, x, cos_sin, out)
    return [*outs, qkv[2]]


class _RotaryAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        kernels: Kernels,
        specs: _Specs,
        cos_sin: Tensor,
        x: Tensor,
        gain: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        weights, biases, for_backward = parameters[:4], parameters[4:], specs.for_backward
        norm_out, qkv, firsts = pre_norms.normed(kernels, specs.norm, x, gain), [], []
        for spec, part in zip(specs.projections, _PARTS, strict=True):
            outs, _, (norm_out, *read) = linear.forward_pass(
                kernels, spec, norm_out, weights[part], biases[part], for_backward
            )
            qkv += outs
            firsts += read
        qkv = [matrix[None] for matrix in _rotated(kernels, specs.rotaries(), cos_sin, qkv)]
        attention_kernels = kernels.for_attention(specs.attention, qkv[0])
        mixed, stats = attention_kernels.attend(specs.attention, qkv, False, for_backward)
        (out,), _, (_, last) = linear.forward_pass(
            kernels, specs.out, mixed[0], weights[3:], biases[3:], for_backward
        )
        keep(ctx, kernels, attention_kernels, specs, specs.norm.dtype if specs.norm else x.dtype)
        source = x if specs.norm else norm_out
        ctx.save_for_backward(source, gain, cos_sin, mixed, stats, last, *qkv, *firsts, *parameters)
        return pre_norms.added(out, x) if specs.norm else out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, attention_kernels, specs, grad_dtype = ctx.call
        x, gain, cos_sin, mixed, stats, last, *saved = ctx.saved_tensors
        qkv, firsts, weights, biases = saved[:3], saved[3:6], saved[6:10], saved[10:]
        dtype, weight_grads, bias_grads = specs.out.dtype, [*weights], [*biases]
        mixed_grad, weight_grads[3:], bias_grads[3:] = linear.backward_pass(  # type: ignore[assignment]
            kernels, specs.out, [grad.to(dtype)], [mixed[0], last], weights[3:], biases[3:], dtype
        )
        assert mixed_grad is not None
        grads = attention_kernels.attend_backward(
            specs.attention, qkv, mixed, stats, mixed_grad[None], False
        )
        grads = _rotated(
            kernels, specs.rotaries(backwards=True), cos_sin, [batch[0] for batch in grads]
        )
        norm_out, x_grad, gain_grad = pre_norms.normed(kernels, specs.norm, x, gain), None, None
        for spec, part in zip(specs.projections, _PARTS, strict=True):
            norm_out, *_ = operands = pre_norms.operands_again(
                kernels, spec, norm_out, firsts[part]
            )
            x_grad, weight_grads[part], bias_grads[part] = linear.backward_pass(  # type: ignore[assignment]
                kernels,
                spec,
                grads[part],
                operands,
                weights[part],
                biases[part],
                grad_dtype,
                addend=x_grad,
            )
        if specs.norm and x_grad is not None:
            x_grad, gain_grad = pre_norms.backward_pass(kernels, specs.norm, x_grad, grad, x, gain)
        return None, None, None, x_grad, gain_grad, *weight_grads, *bias_grads
