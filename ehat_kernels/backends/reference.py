"""The `torch` back end: plain slicing with autograd. It defines the right answer on any device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..offsets import Offsets, Padding
from ..size import SizeLike, capacity, read
from . import host
from .host import block
from .interface import (
    IGNORED_LABEL,
    AdamWSpec,
    AdamWTensors,
    AttentionSpec,
    Bias,
    Dropout,
    EmbeddingSpec,
    GateSpec,
    LinearSpec,
    NormSpec,
    RotarySpec,
)

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def _at_capacity(x: Tensor, rows: SizeLike, width: SizeLike) -> Tensor:
    padding = (0, capacity(width) - x.size(-1), 0, capacity(rows) - x.size(-2))
    return F.pad(x, padding) if any(padding) else x


def linear(spec: LinearSpec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, n, k = read(spec.rows), read(spec.out_features), read(spec.in_features)
    out = F.linear(
        block(x, rows, k).contiguous().to(spec.dtype),  # or AMX would read NaN beside a row
        weight[:n, :k].to(spec.dtype),
        None if bias is None else bias[:n].to(spec.dtype),
    )
    if spec.activation is not None:
        out = ACTIVATION_FUNCTIONS[spec.activation](out)
    return _at_capacity(out, spec.rows, spec.out_features)


def dropout(spec: Dropout | None, x: Tensor) -> Tensor:
    if spec is None:
        return x
    rate, seed = host.read_dropout(spec)
    generator = torch.Generator(x.device).manual_seed(seed)
    kept = torch.empty_like(x).bernoulli_(1 - rate, generator=generator)
    return x * (kept.div_(1 - rate) if rate < 1 else kept)


def attention_dropout(spec: AttentionSpec, weights: Tensor) -> Tensor:
    return dropout(spec.dropout, weights)


def layer_norm(
    spec: NormSpec, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    rows, width = read(spec.rows), read(spec.width)
    total = dropout(spec.dropout, block(x, rows, width))
    if residual is not None:
        total = total + block(residual, rows, width)
    if weight is not None and weight.dtype != total.dtype:
        total = total.float()
    weight, bias = (None if p is None else p[:width].to(total.dtype) for p in (weight, bias))
    if spec.is_rms:
        out = F.rms_norm(total, (width,), weight, spec.eps) * host.read_width_scale(spec)
    else:
        out = F.layer_norm(total, (width,), weight, bias, spec.eps)
    return _at_capacity(out.to(spec.dtype), spec.rows, spec.width)


def rotary(spec: RotarySpec, x: Tensor, cos_sin: Tensor) -> Tensor:
    rows, width, size = read(spec.rows), read(spec.width), cos_sin.size(1)
    host.check_whole_heads(width, size)
    a, b = block(x, rows, width).unflatten(1, (width // size, size)).chunk(2, 2)
    cos, sin = cos_sin[:rows, None].chunk(2, 2)
    sin = -sin if spec.backwards else sin
    out = torch.cat([a * cos - b * sin, b * cos + a * sin], 2).flatten(1)
    return _at_capacity(out.to(x.dtype), spec.rows, spec.width)


def gate(spec: GateSpec, gate: Tensor, up: Tensor) -> Tensor:
    gate, up = (block(x, read(spec.rows), read(spec.width)) for x in (gate, up))
    opened = gate if spec.activation is None else ACTIVATION_FUNCTIONS[spec.activation](gate)
    return _at_capacity(opened * up, spec.rows, spec.width)


def embedding(spec: EmbeddingSpec, ids: Tensor, weight: Tensor) -> Tensor:
    ids = ids[: read(spec.rows)]
    host.check_ids(ids, len(weight))
    out = F.embedding(ids, weight[:, : read(spec.width)], spec.padding_idx)
    return _at_capacity(out, spec.rows, spec.width)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    host.check_labels(labels, logits.size(1))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


def divergences(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, temperature: float
) -> Tensor:
    """Each row's Kullback-Leibler divergence from the teacher, as in Hinton's distillation."""
    precise = torch.promote_types(logits.dtype, torch.float32)
    student, teacher = (
        (x.to(precise) / temperature).log_softmax(1) for x in (logits, teacher_logits)
    )
    terms = F.kl_div(student, teacher, reduction="none", log_target=True)
    return temperature**2 * terms.sum(1).where(labels != IGNORED_LABEL, 0)


def _layout(offsets: Tensor, rows: int, known: Offsets | None) -> Padding:
    return (known or host.read_lengths(offsets, rows)).padding


def _unpack(packed: Tensor, layout: Padding) -> Tensor:
    real, rest = layout.real, packed.shape[2:]
    padded = packed.new_zeros(real.numel(), *rest)
    padded = padded.index_copy(0, layout.slots, packed[0, : len(layout.slots)])
    return padded.view(*real.shape, *rest)


def mix(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention on [batch, heads, length, size]. Keys and values may have a head per group."""
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    if spec.dropout is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # What SDPA does, spelled out so that the dropout mask is ours.
    precise = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(precise) @ (k.to(precise) * scale).mT
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
        weights = attention_dropout(spec, scores.softmax(-1))
        return (weights @ v.to(precise)).to(q.dtype)


def _dense(bias: Bias, heads: int, behind: Tensor) -> Tensor:
    values = bias.values[:, :heads]
    if not bias.is_relative:
        return values[..., : behind.size(2)]
    reach = values.size(3) // 2
    return values[0, :, 0][:, (reach - behind).clamp(0, 2 * reach)].transpose(0, 1)


def attention(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, *, mix: Callable[..., Tensor] = mix
) -> Tensor:
    heads, width, scale = host.read_heads(spec)
    rows, keys, key_width = q.size(1), read(spec.key_length), width // host.read_group(spec)
    q, k, v = q[..., :width], k[:, :keys, :key_width], v[:, :keys, :key_width]
    real_queries = q.new_ones(q.shape[:2], dtype=torch.bool)
    real_keys = k.new_ones(k.shape[:2], dtype=torch.bool)
    key_mask = real_keys if spec.key_mask is None else spec.key_mask[:, :keys]
    if spec.query_offsets is not None and spec.key_offsets is not None:
        known = spec.lengths or (None, None)
        query_layout = _layout(spec.query_offsets, rows, known[0])
        key_layout = _layout(spec.key_offsets, keys, known[1])
        real_queries, real_keys, q = query_layout.real, key_layout.real, _unpack(q, query_layout)
        k, v, key_mask = (_unpack(x, key_layout) for x in (k, v, key_mask))

    # The last query of a sequence stands at its last key.
    position = real_queries.cumsum(1) + (real_keys.sum(1) - real_queries.sum(1))[:, None]
    behind = position[:, :, None] - real_keys.cumsum(1)[:, None, :]
    visible = (behind <= spec.reach_back) & (-behind <= spec.reach_ahead) & key_mask[:, None, :]
    seen, sees = visible.any(1)[..., None], visible.any(2, keepdim=True)
    # A weight of zero would not cancel a NaN. The copies are also aligned, as fused SDPA needs.
    q, k, v = q.where(sees, 0), k.where(seen, 0), v.where(seen, 0)

    q, k, v = (x.unflatten(2, (-1, width // heads)).transpose(1, 2) for x in (q, k, v))
    if spec.bias is None:
        out = mix(spec, q, k, v, mask=(visible | ~sees)[:, None], scale=scale)
    else:
        added = _dense(spec.bias, heads, behind).to(q.dtype).where(visible[:, None], -torch.inf)
        is_blind = (added == -torch.inf).all(3, keepdim=True)
        out = mix(spec, q, k, v, mask=added.where(~is_blind, 0), scale=scale).where(~is_blind, 0)
    out = out.transpose(1, 2).flatten(2).where(sees, 0)
    if spec.query_offsets is not None:
        out = out.flatten(0, 1).index_select(0, query_layout.slots)[None]
    return _at_capacity(out, rows, spec.width)


def adamw(spec: AdamWSpec, tensors: AdamWTensors) -> None:
    if spec.found_inf is not None and spec.found_inf:
        return
    lr, (beta1, beta2) = float(spec.lr), spec.betas
    torch._foreach_add_(tensors.steps, 1)
    for slot in zip(*tensors, strict=True):
        precise = torch.promote_types(slot[0].dtype, torch.float32)
        param, grad, avg, avg_sq, step = (x.to(precise) for x in slot)
        if spec.grad_scale is not None:
            grad = grad / spec.grad_scale
        avg = avg.lerp(grad, 1 - beta1)
        avg_sq = avg_sq * beta2 + grad * grad * (1 - beta2)
        denominator = (avg_sq / (1 - beta2 ** float(step))).sqrt() + spec.eps
        param = param * (1 - lr * spec.weight_decay)
        param = param - lr / (1 - beta1 ** float(step)) * avg / denominator
        for old, new in (slot[0], param), (slot[2], avg), (slot[3], avg_sq):
            old.copy_(new.where(grad != 0, old) if spec.active_only else new)
