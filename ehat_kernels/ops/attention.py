"""Attention for any head size, on padded or packed batches, without the score matrix."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import UNLIMITED, AttentionSpec, Kernels
from ..size import Size, SizeLike, capacity
from .checks import check_device, check_dims, check_scalar, check_size, compute_dtype, leading
from .dropout import draw
from .memory import empty, empty_like
from .recording import apply, opaque, opaque_backward


@opaque
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    num_heads: SizeLike,
    *,
    head_size: SizeLike | None = None,
    width: SizeLike | None = None,
    offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    key_length: SizeLike | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | Tensor | None = None,
    dropout: float | Tensor = 0.0,
) -> Tensor:
    """`softmax(q k^T * scale) v` for `num_heads` contiguous groups of channels.

    Inputs are [batch, length, channels], or packed [rows, channels] with `offsets`: 0, then the
    row after each sequence. `key_offsets` cuts packed keys differently. Rows after the last
    sequence give zeros. The heads fill `width` channels: by default all, or `num_heads *
    head_size`. `key_length` counts the keys in use, as in a cache, and `key_mask` is true for
    those that may be seen. A query that sees no key gives zeros.

    The last query stands at the last key. `causal` hides later keys, and `window` those that are
    `window` or more positions away. `scale` defaults to 1 / sqrt(head size).
    """
    dtype = compute_dtype({"q": q, "k": k, "v": v})
    check_batches({"q": q, "k": k, "v": v}, offsets)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k is {list(k.shape)}, but v is {list(v.shape)}")
    if width is None and head_size is None and not q.size(-1) == k.size(-1) == v.size(-1):
        widths = f"{q.size(-1)}, {k.size(-1)} and {v.size(-1)}"
        raise ValueError(f"q, k and v must be equally wide, not {widths}")
    channels = min(x.size(-1) for x in (q, k, v))
    width = joint_width(num_heads, head_size, width, channels, q.device)
    width = check_size("width", width, channels, "the inputs' last dimension", q.device, least=1)
    spec = make_spec(
        q.shape[:-1],
        k.shape[:-1],
        q.device,
        num_heads,
        width,
        offsets=offsets,
        key_offsets=key_offsets,
        key_length=key_length,
        key_mask=key_mask,
        causal=causal,
        window=window,
        scale=scale,
        dropout=dropout,
    )
    k, v = (leading(x, -2, spec.key_length) for x in (k, v))
    qkv = [leading(x, -1, width).to(dtype) for x in (q, k, v)]
    if offsets is not None:
        qkv = [x[None] for x in qkv]
    kernels = backends.select(q.device, dtype)
    if kernels is None:
        out = reference.attention(spec, *qkv)
    else:
        has_gaps = offsets is not None and not (
            covers(spec.query_offsets, q.size(0)) and covers(spec.key_offsets, k.size(0))
        )
        out = apply(_Attention, kernels, spec, has_gaps, *qkv)
    return out if offsets is None else out.squeeze(0)


def check_batches(inputs: dict[str, Tensor], offsets: Tensor | None) -> None:
    layout, dims = ("without", 3) if offsets is None else ("with", 2)
    for name, x in inputs.items():
        check_dims(f"{name}, {layout} offsets,", x, dims)
    sizes = {name: x.size(0) for name, x in inputs.items()}
    if offsets is None and len(set(sizes.values())) > 1:
        raise ValueError(f"the batch sizes differ: {sizes}")


def covers(offsets: Tensor | None, rows: int) -> bool:
    """Whether the sequences are known, without waiting for a GPU, to fill all the rows."""
    return offsets is not None and offsets.is_cpu and host.read_offsets(offsets, rows)[-1] == rows


def joint_width(
    heads: SizeLike,
    head_size: SizeLike | None,
    width: SizeLike | None,
    limit: int,
    device: torch.device,
) -> SizeLike | None:
    """The channels that the heads fill together, if either way of saying so was used."""
    if head_size is None:
        return width
    if width is not None:
        raise ValueError("give the heads' size or their joint width, not both")
    heads = check_size("num_heads", heads, UNLIMITED, "attention", device, least=1)
    head_size = check_size("head_size", head_size, limit, "the available width", device, least=1)
    if isinstance(heads, int) and isinstance(head_size, int):
        if heads * head_size > limit:
            raise ValueError(f"{heads} heads of size {head_size} do not fit the width {limit}")
        return heads * head_size
    values = [s.value if isinstance(s, Size) else s for s in (heads, head_size)]
    first, second = (s.multiple if isinstance(s, Size) else s for s in (heads, head_size))
    multiple = first * second
    most = min(capacity(heads) * capacity(head_size), limit // multiple * multiple)
    return Size(operator.mul(*values), most, multiple)


def _check_offsets(name: str, offsets: Tensor, device: torch.device) -> Tensor:
    check_device(name, offsets, device)
    check_dims(name, offsets, 1)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {offsets.dtype}")
    if offsets.numel() == 0:
        raise ValueError(f"{name} must have at least 1 entry, not 0")
    return offsets.contiguous()


def make_spec(
    queries: tuple[int, ...],
    keys: tuple[int, ...],
    device: torch.device,
    num_heads: SizeLike,
    width: SizeLike,
    *,
    offsets: Tensor | None,
    key_offsets: Tensor | None,
    key_length: SizeLike | None,
    key_mask: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | Tensor | None,
    dropout: float | Tensor,
) -> AttentionSpec:
    """Checks the options against the leading dimensions of the queries and the keys."""
    heads = check_size("num_heads", num_heads, capacity(width), "the width", device, least=1)
    if isinstance(heads, int) and isinstance(width, int):
        host.check_heads(heads, width)
    check_size("the length", max(queries[-1], keys[-1]), UNLIMITED, "attention", device)
    key_length = check_size("key_length", key_length, keys[-1], "the number of keys", device)
    if offsets is not None:
        offsets = _check_offsets("offsets", offsets, device)
        if key_offsets is None and queries != keys:
            raise ValueError(f"{queries[0]} packed queries and {keys[0]} keys need key_offsets")
        key_offsets = offsets if key_offsets is None else key_offsets
        key_offsets = _check_offsets("key_offsets", key_offsets, device)
        if len(key_offsets) != len(offsets):
            raise ValueError(
                f"there are {len(offsets)} offsets, but {len(key_offsets)} key_offsets"
            )
    elif key_offsets is not None:
        raise ValueError("key_offsets need offsets")
    if key_mask is not None:
        check_device("key_mask", key_mask, device)
        if key_mask.is_floating_point():
            raise TypeError(f"key_mask must be boolean or integer, not {key_mask.dtype}")
        if key_mask.shape != keys:
            raise ValueError(f"key_mask is {list(key_mask.shape)}, but the keys are {list(keys)}")
        key_mask = leading(torch.atleast_2d(key_mask), 1, key_length).bool().contiguous()
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    reach = UNLIMITED if window is None else min(operator.index(window) - 1, UNLIMITED)
    return AttentionSpec(
        heads,
        width,
        offsets,
        key_offsets,
        key_length,
        key_mask,
        reach,
        0 if causal else reach,
        None if scale is None else check_scalar("scale", scale, device),
        draw(dropout, device),
    )


def _buffer(like: Tensor, zeroed: bool) -> Tensor:
    return empty_like(like).zero_() if zeroed else empty_like(like)


def forward_pass(
    kernels: Kernels, spec: AttentionSpec, qkv: Sequence[Tensor], has_gaps: bool = False
) -> tuple[Tensor, Tensor]:
    """The output and the softmax's statistics."""
    q = qkv[0]
    out = _buffer(q, has_gaps)
    stats = empty((capacity(spec.heads), 2, q.size(0) * q.size(1)), torch.float32, q.device)
    kernels.attention_forward(spec, qkv, out, stats)
    return out, stats


def backward_pass(
    kernels: Kernels,
    spec: AttentionSpec,
    grad: Tensor,
    qkv: Sequence[Tensor],
    out: Tensor,
    stats: Tensor,
    has_gaps: bool = False,
) -> list[Tensor]:
    grads = [_buffer(x, has_gaps) for x in qkv]
    kernels.attention_backward(spec, qkv, out, stats, grad, grads)
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, spec: AttentionSpec, has_gaps: bool, *qkv: Tensor
    ) -> Tensor:
        out, stats = forward_pass(kernels, spec, qkv, has_gaps)
        ctx.call = kernels, spec, has_gaps
        ctx.save_for_backward(out, stats, *qkv)
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec, has_gaps = ctx.call
        out, stats, *qkv = ctx.saved_tensors
        return None, None, None, *backward_pass(kernels, spec, grad, qkv, out, stats, has_gaps)
