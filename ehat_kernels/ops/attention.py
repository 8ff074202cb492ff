"""Attention for any head size, on padded or packed batches, without the score matrix."""

from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import UNLIMITED, AttentionSpec, Bias, Kernels, reaches
from ..offsets import Offsets
from ..size import Size, SizeLike, capacity
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import (
    check_device,
    check_dims,
    check_scalar,
    check_size,
    compute_dtype,
    is_readable,
    leading,
)
from .base.registering import Flags, Kept, Operator, Tensors
from .dropout import draw

QUERIES, KEYS = 0, 1  # the two sides of a packed batch


@traceable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    num_heads: SizeLike,
    *,
    head_size: SizeLike | None = None,
    width: SizeLike | None = None,
    offsets: Tensor | Offsets | None = None,
    key_offsets: Tensor | Offsets | None = None,
    key_length: SizeLike | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | Tensor | None = None,
    dropout: float | Tensor = 0.0,
    rows: SizeLike | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    num_key_heads: SizeLike | None = None,
) -> Tensor:
    """`softmax(q k^T * scale + bias) v` for `num_heads` contiguous groups of channels.

    Inputs are [batch, length, channels], or packed [rows, channels] with `offsets`: 0, then the
    row after each sequence, as a tensor or as `Offsets`. `key_offsets` cuts packed keys
    differently. Rows after the last sequence give zeros. The heads fill `width` channels: by
    default all, or `num_heads * head_size`. `key_length` counts the keys in use, as in a cache, and
    `key_mask` is true for those that may be seen. A query that sees no key gives zeros. `rows`
    counts the packed queries. As a `Size`, it leaves rows after the last sequence undefined, in the
    result and in all three gradients, which saves a GPU the launches that would clear them.

    The last query stands at the last key. `causal` hides later keys, and `window` those that are
    `window` or more positions away. `scale` defaults to 1 / sqrt(head size).

    A padded batch's `bias` broadcasts to [batch, heads, queries, keys], and -inf hides a key.
    `relative_bias` is [heads, 2 * R + 1] instead, for any batch: a key that is d positions after
    its query reads column R + d, or the nearest that exists. Either may have spare heads.

    With `num_key_heads`, k and v have only that many heads, each for a group of adjacent queries.
    """
    dtype = compute_dtype({"q": q, "k": k, "v": v})
    check_batches({"q": q, "k": k, "v": v}, offsets)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k is {list(k.shape)}, but v is {list(v.shape)}")
    sized = (q, k, v) if num_key_heads is None else (q,)
    if width is None and head_size is None and any(x.size(-1) != q.size(-1) for x in sized):
        widths = f"{q.size(-1)}, {k.size(-1)} and {v.size(-1)}"
        raise ValueError(f"q, k and v must be equally wide, not {widths}")
    if rows is not None:
        check_dims("q, when its rows are given,", q, 2)
        q = leading(q, 0, check_size("rows", rows, q.size(0), "q's first dimension", q.device))
    channels = min(x.size(-1) for x in sized)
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
    if type(head_size) is int:
        spec = spec._replace(head_size=head_size)
    if bias is not None or relative_bias is not None:
        spec = spec._replace(bias=_checked_bias(bias, relative_bias, spec, q, k))
    k, v = (leading(x, -2, spec.key_length) for x in (k, v))
    key_width = width
    if num_key_heads is not None:
        spec, key_width = _grouped(spec, num_key_heads, k, v)
    qkv = [leading(x, -1, n).to(dtype) for x, n in ((q, width), (k, key_width), (v, key_width))]
    kernels = backends.select(q.device, dtype)
    values = spec.bias and spec.bias.values
    if kernels is None:
        out = operator(spec, *_batched(qkv), values)
        return out if offsets is None else out.squeeze(0)
    has_gaps = (
        offsets is not None
        and not isinstance(rows, Size)
        and not (covers(spec, QUERIES, q.size(0)) and covers(spec, KEYS, k.size(0)))
    )
    return apply(_Attention, kernels, spec, has_gaps, torch.is_grad_enabled(), values, *qkv)


def _grouped(
    spec: AttentionSpec, key_heads: SizeLike, k: Tensor, v: Tensor
) -> tuple[AttentionSpec, int]:
    """With the keys' width, which is all that there is if only the device knows it."""
    if spec.bias is not None:
        raise ValueError("attention with num_key_heads takes no bias")
    heads, width, most = spec.heads, spec.width, min(k.size(-1), v.size(-1))
    key_heads = check_size("num_key_heads", key_heads, capacity(heads), "num_heads", k.device, 1)
    if type(heads) is not int or type(width) is not int:
        return spec._replace(key_heads=key_heads), most
    if type(key_heads) is int:
        host.check_group(heads, key_heads)
    used = width // heads * capacity(key_heads)
    check_size("the keys' width", used, most, "the last dimension of k and v", k.device)
    return spec._replace(key_heads=None if key_heads == heads else key_heads), used


def _checked_bias(
    dense: Tensor | None, relative: Tensor | None, spec: AttentionSpec, q: Tensor, k: Tensor
) -> Bias:
    heads, name = capacity(spec.heads), "bias" if relative is None else "relative_bias"
    if dense is not None and relative is not None:
        raise ValueError("give a bias or a relative_bias, not both")
    if relative is not None:
        check_dims(name, relative, 2)
        if relative.size(1) % 2 == 0:
            raise ValueError(f"{name} needs an odd number of columns, not {relative.size(1)}")
        values = relative[None, :, None]
    elif dense is None or spec.query_offsets is not None:
        raise ValueError("a packed batch takes a relative_bias, but no bias")
    else:
        check_dims(name, dense, 2, 3, 4)
        values, whole = dense[(None,) * (4 - dense.dim())], [q.size(0), heads, q.size(1), k.size(1)]
        if any(values.size(dim) not in (1, whole[dim]) for dim in (0, 2, 3)):
            raise ValueError(f"{name} is {list(dense.shape)}, which does not broadcast to {whole}")
        values = values if values.size(3) == 1 else leading(values, 3, spec.key_length)
    check_device(name, values, q.device)
    if not values.is_floating_point():
        raise TypeError(f"{name} must be floating point, not {values.dtype}")
    if values.size(1) != 1:
        check_size("num_heads", spec.heads, values.size(1), name, q.device)
        values = leading(values, 1, heads)
    return Bias(values.to(torch.promote_types(q.dtype, torch.float32)), relative is not None)


def _batched(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Packed rows are a batch of one."""
    return tensors if tensors[0].dim() == 3 else [x[None] for x in tensors]


def check_batches(inputs: dict[str, Tensor], offsets: Tensor | Offsets | None) -> None:
    layout, dims = ("without", 3) if offsets is None else ("with", 2)
    for name, x in inputs.items():
        check_dims(f"{name}, {layout} offsets,", x, dims)
    sizes = {name: x.size(0) for name, x in inputs.items()}
    if offsets is None and any(size != x.size(0) for size in sizes.values()):
        raise ValueError(f"the batch sizes differ: {sizes}")


def covers(spec: AttentionSpec, side: int, rows: int) -> bool:
    """Whether one side's sequences are known, without waiting for a GPU, to fill all rows."""
    if spec.lengths is not None:
        return spec.lengths[side].rows == rows
    offsets = spec.key_offsets if side else spec.query_offsets
    return (
        offsets is not None
        and is_readable(offsets)
        and host.read_offsets(offsets, rows)[-1] == rows
    )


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
    return Size(mul(*values), most, multiple)


def _check_offsets(name: str, offsets: Tensor | Offsets, rows: int, device: torch.device) -> Tensor:
    if isinstance(offsets, Offsets):
        check_device(name, offsets.values, device)
        if offsets.rows > rows:
            raise ValueError(f"{name} end at {offsets.rows}, but there are only {rows} rows")
        return offsets.values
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
    offsets: Tensor | Offsets | None,
    key_offsets: Tensor | Offsets | None,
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
    starts = key_starts = lengths = None
    if offsets is not None:
        if key_offsets is None and queries != keys:
            raise ValueError(f"{queries[0]} packed queries and {keys[0]} keys need key_offsets")
        key_offsets = offsets if key_offsets is None else key_offsets
        starts = _check_offsets("offsets", offsets, queries[0], device)
        key_starts = _check_offsets("key_offsets", key_offsets, capacity(key_length), device)
        if key_starts is not starts and len(key_starts) != len(starts):
            raise ValueError(f"there are {len(starts)} offsets, but {len(key_starts)} key_offsets")
        if isinstance(offsets, Offsets) and isinstance(key_offsets, Offsets):
            lengths = offsets, key_offsets
    elif key_offsets is not None:
        raise ValueError("key_offsets need offsets")
    if key_mask is not None:
        check_device("key_mask", key_mask, device)
        if key_mask.is_floating_point():
            raise TypeError(f"key_mask must be boolean or integer, not {key_mask.dtype}")
        if key_mask.shape != keys:
            raise ValueError(f"key_mask is {list(key_mask.shape)}, but the keys are {list(keys)}")
        key_mask = leading(torch.atleast_2d(key_mask), 1, key_length).bool().contiguous()
    return AttentionSpec(
        heads,
        width,
        starts,
        key_starts,
        key_length,
        key_mask,
        *reaches(causal, window),
        None if scale is None else check_scalar("scale", scale, device),
        draw(dropout, device),
        lengths,
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        kernels: Kernels,
        spec: AttentionSpec,
        has_gaps: bool,
        for_backward: bool,
        bias: Tensor | None,
        *qkv: Tensor,
    ) -> Tensor:
        batched = _batched(qkv)
        kernels = kernels.for_attention(spec, batched[0])
        out, stats = kernels.attend(spec, batched, has_gaps, for_backward)
        keep(ctx, kernels, spec, has_gaps)
        ctx.save_for_backward(out, stats, *batched)
        # Not a view, which autograd would not let the caller modify in place.
        return out if batched is qkv else out[0].detach()

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, spec, has_gaps = ctx.call
        out, stats, *qkv = ctx.saved_tensors
        grads = kernels.attend_backward(spec, qkv, out, stats, _batched([grad])[0], has_gaps)
        qkv_grads = grads[:3] if grad.dim() == 3 else [x[0] for x in grads[:3]]
        return None, None, None, None, grads[3] if len(grads) == 4 else None, *qkv_grads


_Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]  # q, k, v and the bias


class _Operator(Operator[AttentionSpec, _Inputs]):
    keeps_result = True

    def reference(self, spec: AttentionSpec, inputs: _Inputs) -> Tensor:
        return reference.attention(spec, *inputs[:3])

    def forward(
        self, kernels: Kernels, spec: AttentionSpec, wanted: Flags, inputs: _Inputs
    ) -> Tensors:
        spec, has_gaps = _with_bias(spec, inputs[3]), spec.query_offsets is not None
        return kernels.without_library().attend(spec, inputs[:3], has_gaps, any(wanted))

    def fake(self, spec: AttentionSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        q = inputs[0]
        stats = q.new_empty(capacity(spec.heads), 2, q.size(0) * q.size(1), dtype=torch.float32)
        return q.new_empty(q.shape), stats

    def backward(
        self, kernels: Kernels, spec: AttentionSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        spec, has_gaps = _with_bias(spec, inputs[3]), spec.query_offsets is not None
        (out, stats), native = kept, kernels.without_library()
        return native.attend_backward(spec, inputs[:3], out, stats, grad, has_gaps)


def _with_bias(spec: AttentionSpec, values: Tensor | None) -> AttentionSpec:
    if spec.bias is None or values is None:
        return spec
    return spec._replace(bias=spec.bias._replace(values=values))


operator = _Operator("attention", "Tensor q, Tensor k, Tensor v, Tensor? bias", AttentionSpec)
