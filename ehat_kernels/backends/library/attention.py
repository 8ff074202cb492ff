"""Attention by torch's fused kernels, whose own autograd nodes give the gradients."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...offsets import Offsets
from .. import host, reference
from ..interface import UNLIMITED, AttentionSpec
from .abilities import Abilities

_FLASH_HEAD = 192  # wider heads have no backward pass with dropout on consumer cards


class _Route(NamedTuple):
    """One way to run a call. `split` lays out a batch as `mix` takes it, and `merge` undoes that.
    Each is the other's gradient, so autograd records only `mix`."""

    mix: Callable[..., Tensor]
    split: Callable[[Tensor], Tensor] = lambda x: x
    merge: Callable[[Tensor], Tensor] = lambda x: x


class _Graph(NamedTuple):
    route: _Route
    leaves: list[Tensor]
    out: Tensor


def forward(
    abilities: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor], for_backward: bool
) -> tuple[Tensor, Tensor]:
    """The output, and a token to save for `backward`. The token carries the inner graph, which so
    lives exactly as long as the op's saved tensors."""
    token = torch.empty(0)
    if not for_backward:
        route = _route(abilities, spec, *qkv)
        return route.merge(_mixed(route, spec, [*map(route.split, qkv)])), token
    vars(token)["graph"] = graph = _recorded(abilities, spec, qkv)
    return graph.route.merge(graph.out.detach()), token


def backward(
    abilities: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor], token: Tensor, grad: Tensor
) -> Sequence[Tensor]:
    graph = vars(token).get("graph")
    if graph is None:  # activation checkpointing has let go of the token
        with torch.autocast(grad.device.type, enabled=False):
            graph = _recorded(abilities, spec, qkv)
    route, leaves, out = graph
    grad = route.split(grad)
    grads = torch.autograd.grad(out, leaves, grad, retain_graph=True, materialize_grads=True)
    return [*map(route.merge, grads[:3]), *grads[3:]]


def _recorded(abilities: Abilities, spec: AttentionSpec, qkv: Sequence[Tensor]) -> _Graph:
    more = []
    if (bias := spec.bias) is not None and bias.values.requires_grad:
        more.append(bias.values.detach().requires_grad_())
        spec = spec._replace(bias=bias._replace(values=more[0]))
    route = _route(abilities, spec, *qkv)
    leaves = [route.split(x).detach().requires_grad_() for x in qkv]
    # Hooks of its own hide the inner graph from checkpointing's, which would run the layer again.
    is_hooked = host.has_saved_tensor_hooks()
    hidden = saved_tensors_hooks(Tensor.detach, Tensor.detach) if is_hooked else nullcontext()
    with torch.enable_grad(), hidden:
        return _Graph(route, leaves + more, _mixed(route, spec, leaves))


def _mixed(route: _Route, spec: AttentionSpec, qkv: list[Tensor]) -> Tensor:
    """Runs a route under the op's seed, since fused attention takes no generator."""
    (rate, seed), device = host.read_dropout(spec.dropout), qkv[0].device
    if not 0 < rate < 1:
        return route.mix(*qkv, 0.0)
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        return route.mix(*qkv, rate)
    finally:
        generator.set_state(state)


def _route(abilities: Abilities, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> _Route:
    if host.read_dropout(spec.dropout)[0] == 1:
        return _Route(lambda q, k, v, _: reference.attention(spec, q, k, v))
    heads, width, scale = host.read_heads(spec)
    size, (batch, rows, channels), (_, keys, key_width) = width // heads, q.shape, k.shape
    packing = _packing(spec, q, k)
    is_plain = spec.key_mask is None and width == channels and type(spec.key_length) is int
    is_plain &= key_width == v.shape[2] == width // host.read_group(spec)
    if packing is not None:
        is_plain &= packing[0].shortest > 0 and packing[1].shortest > 0
        is_plain &= packing[0].rows == rows and packing[1].rows == keys
    if not (is_plain and spec.bias is None and batch and rows and keys and scale > 0):
        return _Route(partial(_masked, abilities, spec))

    causal, is_near = spec.reach_ahead == 0, spec.reach_back < UNLIMITED
    is_ragged = packing is not None and any(x.shortest < x.longest for x in packing)
    # SDPA's own causal mask puts the first query at the first key.
    is_square = rows == keys if packing is None else packing[0].lengths == packing[1].lengths
    needs_mask = is_near or (causal and not is_square)
    if packing is not None and (is_ragged or needs_mask) and has_flash(abilities, spec, q, size):
        return _Route(
            lambda q, k, v, rate: _flash(spec, packing, q, k, v, rate, scale),
            lambda x: _aligned(x.reshape(x.shape[1], -1, size), abilities),
            lambda x: _cut(x, size).reshape(1, x.shape[0], -1),
        )
    if needs_mask:
        return _Route(partial(_masked, abilities, spec))

    sequences = batch if packing is None else len(packing[0].lengths)

    def split(x: Tensor) -> Tensor:
        by_head = x.reshape(sequences, -1, x.shape[2] // size, size)
        return _aligned(by_head, abilities).transpose(1, 2)

    def merge(x: Tensor) -> Tensor:
        return _cut(x, size).transpose(1, 2).reshape(batch, -1, x.shape[1] * size)

    if packing is None or not is_ragged:
        return _Route(
            lambda *x: mix(abilities, spec, x[:3], None, x[3], causal, scale), split, merge
        )
    queries, others = (side.padding for side in packing)

    def padded(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        sides = (q, queries), (k, others), (v, others)
        qkv = [split(x.index_select(1, side.rows)) for x, side in sides]
        mask = None if causal else others.real[:, None, None]
        mixed = mix(abilities, spec, qkv, mask, rate, causal, scale)
        return merge(mixed).index_select(1, queries.slots)

    return _Route(padded)


def _cut(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else x[..., :size]


def _packing(spec: AttentionSpec, q: Tensor, k: Tensor) -> tuple[Offsets, Offsets] | None:
    if spec.lengths is not None or spec.query_offsets is None or spec.key_offsets is None:
        return spec.lengths
    queries = host.read_lengths(spec.query_offsets, q.size(1))
    return queries, host.read_lengths(spec.key_offsets, k.size(1))


def has_flash(abilities: Abilities, spec: AttentionSpec, q: Tensor, size: int) -> bool:
    return abilities.has_flash and q.element_size() == 2 and size <= _FLASH_HEAD


def _aligned(x: Tensor, abilities: Abilities) -> Tensor:
    """Pads and aligns heads, which a GPU reads 16 bytes at a time. Zeros change no score."""
    if not abilities.is_gpu:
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
    """FlashAttention on packed sequences, by the private operator: `varlen_attn` has no dropout."""
    (queries, keys), window = packing, {}
    if spec.reach_back < UNLIMITED:
        window = {"window_size_left": spec.reach_back, "window_size_right": spec.reach_ahead}
    layout = queries.values, keys.values, queries.longest, keys.longest
    return torch.ops.aten._flash_attention_forward.default(
        q, k, v, *layout, rate, spec.reach_ahead == 0, False, scale=scale, **window
    )[0]


def mix(
    abilities: Abilities,
    spec: AttentionSpec,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float,
) -> Tensor:
    """Calls SDPA. On a GPU it would copy grouped keys unless FlashAttention serves the call, so
    there each call takes one head of every group."""
    q, k, v = qkv
    sdpa = partial(F.scaled_dot_product_attention, dropout_p=rate, is_causal=causal, scale=scale)
    group = q.size(1) // k.size(1)
    is_direct = group == 1 or not abilities.is_gpu
    if is_direct or (mask is None and has_flash(abilities, spec, q, q.size(3))):
        return sdpa(q, k, v, mask, enable_gqa=group > 1)
    members = q.unflatten(1, (-1, group)).unbind(2)
    return torch.stack([sdpa(member, k, v, mask) for member in members], 2).flatten(1, 2)


def _masked(
    abilities: Abilities, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, rate: float
) -> Tensor:
    """The fallback for every call: the reference's padding and mask, around SDPA's dropout."""

    def fused(spec: AttentionSpec, *qkv: Tensor, mask: Tensor, scale: float) -> Tensor:
        size = qkv[0].size(3)
        if qkv[0].is_cuda and size % 8:
            qkv = tuple(F.pad(x, (0, -size % 8)) for x in qkv)
        return mix(abilities, spec, qkv, mask, rate, False, scale)[..., :size]

    return reference.attention(spec, q, k, v, mix=fused)
