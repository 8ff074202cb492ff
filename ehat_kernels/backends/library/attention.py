"""Attention by torch's fused kernels, whose own autograd nodes give the gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...offsets import Offsets
from .. import host, reference
from ..interface import UNLIMITED, AttentionSpec
from .abilities import Abilities

_FLASH_HEAD = 192  # wider heads have no backward pass with dropout on consumer cards


def forward(
    can: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor], for_backward: bool
) -> tuple[Tensor, Tensor]:
    """The output, and a token to save for `backward`. The token carries the inner graph, which so
    lives exactly as long as the op's saved tensors."""
    token = torch.empty(0)
    if not for_backward:
        return _attend(can, spec, *qkv), token
    vars(token)["graph"] = out, _ = _recorded(can, spec, qkv)
    return out.detach(), token


def backward(
    can: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor], token: Tensor, grad: Tensor
) -> Sequence[Tensor]:
    graph = vars(token).get("graph")
    if graph is None:  # activation checkpointing has let go of the token
        with torch.autocast(grad.device.type, enabled=False):
            graph = _recorded(can, spec, qkv)
    return torch.autograd.grad(graph[0], graph[1], grad, retain_graph=True, materialize_grads=True)


def _recorded(
    can: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    bias = spec.bias
    if bias is not None and bias.values.requires_grad:
        leaves.append(bias.values.detach().requires_grad_())
        spec = spec._replace(bias=bias._replace(values=leaves[3]))
    # These hooks hide the inner graph from checkpointing's, which would run the layer once more.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return _attend(can, spec, *leaves[:3]), leaves


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Fused attention takes no generator, and its mask must follow the op's seed."""
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _attend(can: Abilities, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rate, seed = host.read_dropout(spec.dropout)
    if not 0 < rate < 1:
        return _fused(can, spec, q, k, v, 0.0) if rate == 0 else reference.attention(spec, q, k, v)
    with _seeded(q.device, seed):
        return _fused(can, spec, q, k, v, rate)


def _fused(
    can: Abilities, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, rate: float
) -> Tensor:
    heads, width, scale = host.read_heads(spec)
    size, (batch, rows, _), keys = width // heads, q.shape, k.size(1)
    packing = _packing(spec, q, k)
    is_plain = spec.key_mask is None and width == q.size(2) and type(spec.key_length) is int
    is_plain &= k.size(2) == v.size(2) == width // host.read_group(spec)
    if packing is not None:
        is_plain &= all(own.shortest > 0 for own in packing)
        is_plain &= (packing[0].rows, packing[1].rows) == (rows, keys)
    if not (is_plain and spec.bias is None and batch and rows and keys and scale > 0):
        return _masked(can, spec, q, k, v, rate)

    causal, is_near = spec.reach_ahead == 0, spec.reach_back < UNLIMITED
    is_ragged = packing is not None and any(own.shortest < own.longest for own in packing)
    # SDPA's own causal mask puts the first query at the first key.
    is_square = rows == keys if packing is None else packing[0].lengths == packing[1].lengths
    needs_mask = is_near or (causal and not is_square)
    if packing is not None and (is_ragged or needs_mask) and has_flash(can, spec, q, size):
        q, k, v = (_aligned(x.view(x.size(1), -1, size), can) for x in (q, k, v))
        out = _flash(spec, packing, q, k, v, rate, scale)
        return (out if size % 8 == 0 else out[..., :size]).reshape(1, rows, width)
    if needs_mask:
        return _masked(can, spec, q, k, v, rate)

    mask = None
    if packing is not None:
        batch = len(packing[0].lengths)
        if is_ragged:
            queries, others = (own.padding for own in packing)
            q = q.index_select(1, queries.rows)
            k, v = (x.index_select(1, others.rows) for x in (k, v))
            mask = None if causal else others.real[:, None, None]
    split = (x.reshape(batch, -1, x.size(2) // size, size) for x in (q, k, v))
    q, k, v = (_aligned(x, can).transpose(1, 2) for x in split)
    out = mix(can, spec, (q, k, v), mask, rate, causal, scale)
    out = (out if out.size(3) == size else out[..., :size]).transpose(1, 2)
    out = out.reshape(batch if packing is None else 1, -1, width)
    return out.index_select(1, queries.slots) if is_ragged else out


def _packing(spec: AttentionSpec, q: Tensor, k: Tensor) -> tuple[Offsets, Offsets] | None:
    if spec.lengths is not None or spec.query_offsets is None or spec.key_offsets is None:
        return spec.lengths
    queries = host.read_lengths(spec.query_offsets, q.size(1))
    return queries, host.read_lengths(spec.key_offsets, k.size(1))


def has_flash(can: Abilities, spec: AttentionSpec, q: Tensor, size: int) -> bool:
    return can.has_flash and q.element_size() == 2 and size <= _FLASH_HEAD


def _aligned(x: Tensor, can: Abilities) -> Tensor:
    """A GPU's fused kernels read heads 16 bytes at a time. Zeros change no score."""
    if not can.is_gpu:
        return x
    if spare := -x.size(-1) % 8:
        x = F.pad(x, (0, spare))
    is_ready = x.is_contiguous() and x.storage_offset() % 8 == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def _flash(
    spec: AttentionSpec,
    packing: tuple[Offsets, Offsets],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: float,
    scale: float,
) -> Tensor:
    """The public `varlen_attn` has no dropout. Here too, the last query stands at the last key."""
    (queries, keys), window = packing, {}
    if spec.reach_back < UNLIMITED:
        window = {"window_size_left": spec.reach_back, "window_size_right": spec.reach_ahead}
    layout = queries.values, keys.values, queries.longest, keys.longest
    return torch.ops.aten._flash_attention_forward.default(
        q, k, v, *layout, rate, spec.reach_ahead == 0, False, scale=scale, **window
    )[0]


def mix(
    can: Abilities,
    spec: AttentionSpec,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float,
) -> Tensor:
    """Of a GPU's kernels only flash attention takes groups, and without it SDPA would copy the
    keys. Each call then takes one head of every group."""
    q, k, v = qkv
    sdpa = partial(F.scaled_dot_product_attention, dropout_p=rate, is_causal=causal, scale=scale)
    group = q.size(1) // k.size(1)
    if group == 1 or not can.is_gpu or (mask is None and has_flash(can, spec, q, q.size(3))):
        return sdpa(q, k, v, mask, enable_gqa=group > 1)
    members = q.unflatten(1, (-1, group)).unbind(2)
    return torch.stack([sdpa(member, k, v, mask) for member in members], 2).flatten(1, 2)


def _masked(
    can: Abilities, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, rate: float
) -> Tensor:
    """Any call at all: the reference's padding and mask, around SDPA with its dropout."""

    def fused(spec: AttentionSpec, *qkv: Tensor, mask: Tensor, scale: float) -> Tensor:
        size = qkv[0].size(3)
        if qkv[0].is_cuda and size % 8:
            qkv = tuple(F.pad(x, (0, -size % 8)) for x in qkv)
        return mix(can, spec, qkv, mask, rate, False, scale)[..., :size]

    return reference.attention(spec, q, k, v, mix=fused)
