"""A transformer's attention sublayer with its projections, as one autograd node."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import AttentionSpec, Kernels, LinearSpec
from ..offsets import Offsets
from ..size import Size, SizeLike
from . import attention, linear
from .base.autograd import Context, apply, keep, opaque_backward, traceable
from .base.checks import active_input, check_dims, compute_dtype, is_readable, with_batch_shape
from .layer_norm import AddNorm
from .sublayer import OutputProjection, norm_parameters

_LABELS = ("query ", "key ", "value ", "output ")


@traceable
def sliced_multi_head_attention(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    num_heads: SizeLike,
    *,
    memory: Tensor | None = None,
    head_size: SizeLike | None = None,
    attention_width: SizeLike | None = None,
    offsets: Tensor | Offsets | None = None,
    key_offsets: Tensor | Offsets | None = None,
    key_mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | Tensor | None = None,
    dropout: float | Tensor = 0.0,
    add_norm: AddNorm | None = None,
    width: SizeLike | None = None,
    rows: SizeLike | None = None,
    memory_width: SizeLike | None = None,
    memory_rows: SizeLike | None = None,
) -> Tensor:
    """`attention` between sliced projections: query, key, value and output, in that order.

    Keys and values come from `memory`, or else from `x`. The heads fill `attention_width`
    channels: by default the width of `x`, or `num_heads * head_size`. In a packed batch, rows
    after the last sequence give zeros. Giving `rows` (and `memory_rows`) promises that the offsets
    end there, and saves a GPU the launches that would find out.
    """
    biases = linear.check_counts(weights, biases, 4)
    norm = norm_parameters(add_norm)
    named = linear.named_parameters(_LABELS, weights, biases)
    dtype = compute_dtype({"x": x, "memory": memory, **named, **norm})
    attention.check_batches({"x": x} if memory is None else {"x": x, "memory": memory}, offsets)
    if memory is None and key_offsets is not None:
        raise ValueError("key_offsets need a memory")
    rows_given, memory_rows_given = rows is not None, memory_rows is not None
    x, rows, width, queries = active_input("x", x, rows, width)
    if memory is None:
        memory_rows, memory_width, keys = rows, width, queries
    else:
        memory, memory_rows, memory_width, keys = active_input(
            "memory", memory, memory_rows, memory_width, "memory_width"
        )

    check_dims("query weight", weights[0], 2)
    limit = weights[0].size(0)
    joint = attention.joint_width(num_heads, head_size, attention_width, limit, x.device)
    inner = "the heads' width", width if joint is None else joint
    sources = ("width", width), *[("width" if memory is None else "memory_width", memory_width)] * 2
    for label, weight, bias, source in zip(_LABELS, weights, biases, sources, strict=False):
        inner_width = linear.check_block(label, weight, bias, inner, source)
    linear.check_block("output ", weights[3], biases[3], ("width", width), inner)
    spec = attention.make_spec(
        queries,
        keys,
        x.device,
        num_heads,
        inner_width,
        offsets=offsets,
        key_offsets=key_offsets,
        key_length=None,
        key_mask=key_mask,
        causal=causal,
        window=window,
        scale=scale,
        dropout=dropout,
    )

    x, rows, used = _skip_unused_rows(x, rows, rows_given, spec, attention.QUERIES)
    if memory is not None:
        memory, memory_rows, _ = _skip_unused_rows(
            memory, memory_rows, memory_rows_given, spec, attention.KEYS
        )
    specs = _Specs(
        LinearSpec(rows, width, inner_width, dtype),
        LinearSpec(rows if memory is None else memory_rows, memory_width, inner_width, dtype),
        [shape if offsets is None else (1, *shape) for shape in (queries, keys, keys)],
        spec,
        OutputProjection.of(LinearSpec(rows, inner_width, width, dtype), add_norm, x),
        torch.is_grad_enabled(),
    )
    parameters = [*weights[:3], *biases[:3], weights[3], biases[3], *norm.values()]
    kernels = backends.select(x.device, dtype)
    if kernels is None:
        out = _composed(specs, x, x if memory is None else memory, parameters)
    else:
        out = apply(_MultiHeadAttention, kernels, specs, x, memory, *parameters)
    return with_batch_shape(out if used is None else out.where(used, 0), queries)


def _skip_unused_rows(
    x: Tensor, rows: SizeLike, given: bool, spec: AttentionSpec, side: int
) -> tuple[Tensor, SizeLike, Tensor | None]:
    """Keeps rows after the last sequence out of the projections, and so out of the gradients.

    Returns the input, the rows to project, and which rows are in use unless all are.
    """
    offsets = spec.key_offsets if side else spec.query_offsets
    if offsets is None or (given and isinstance(rows, Size)):
        return x, rows, None
    if (given and not is_readable(offsets) and not spec.lengths) or attention.covers(
        spec, side, x.size(0)
    ):
        return x, rows, None
    used = (torch.arange(x.size(0), device=x.device) < offsets[-1])[:, None]
    return x.where(used, 0), Size(offsets[-1].int(), x.size(0)), used


class _Specs(NamedTuple):
    query: LinearSpec
    key_value: LinearSpec
    batch_shapes: list[tuple[int, ...]]
    attention: AttentionSpec
    output: OutputProjection
    for_backward: bool

    def batched(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(matrices, self.batch_shapes, strict=False)
        return [x.view(*shape, x.size(1)) for x, shape in pairs]

    def projections(self, has_memory: bool) -> list[tuple[LinearSpec, slice]]:
        """The linear calls that make q, k and v from x and any memory: their specs and weights."""
        if not has_memory:
            return [(self.query, slice(0, 3))]
        return [(self.query, slice(0, 1)), (self.key_value, slice(1, 3))]


def _composed(
    specs: _Specs, x: Tensor, memory: Tensor, parameters: Sequence[Tensor | None]
) -> Tensor:
    q = linear.operator(specs.query, x, parameters[0], parameters[3])
    k, v = (
        linear.operator(specs.key_value, memory, parameters[i], parameters[i + 3]) for i in (1, 2)
    )
    mixed = attention.operator(specs.attention, *specs.batched([q, k, v]), None)
    return specs.output.composed(x, mixed.flatten(0, 1), parameters[6:])


class _MultiHeadAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        kernels: Kernels,
        specs: _Specs,
        x: Tensor,
        memory: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        weights, biases, output_parameters = parameters[:3], parameters[3:6], parameters[6:]
        sources, for_backward = (x,) if memory is None else (x, memory), specs.for_backward
        qkv: list[Tensor] = []
        operands: list[Tensor] = []
        projections = specs.projections(memory is not None)
        for source, (spec, part) in zip(sources, projections, strict=True):
            outs, _, read = linear.forward_pass(
                kernels, spec, source, weights[part], biases[part], for_backward
            )
            qkv += outs
            operands += read
        qkv = specs.batched(qkv)
        attention_kernels = kernels.for_attention(specs.attention, qkv[0])
        mixed, stats = attention_kernels.attend(specs.attention, qkv, False, for_backward)
        out, output_saved = specs.output.forward(
            kernels, x, mixed.flatten(0, 1), output_parameters, for_backward
        )
        grad_dtypes = [linear.grad_dtype(source) for source in sources]
        keep(ctx, kernels, attention_kernels, specs, grad_dtypes)
        ctx.save_for_backward(mixed, stats, *qkv, *output_saved, *parameters, *operands)
        return out

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, attention_kernels, specs, grad_dtypes = ctx.call
        mixed, stats, *saved = ctx.saved_tensors
        qkv, output_saved, weights, biases = saved[:3], saved[3:6], saved[6:9], saved[9:12]
        output_parameters, operands = saved[12:16], saved[16:]
        mixed_grad, residual_grad, output_grads = specs.output.backward(
            kernels, grad, output_saved, output_parameters, grad_dtypes[0]
        )
        qkv_grads = attention_kernels.attend_backward(
            specs.attention, qkv, mixed, stats, mixed_grad.view_as(mixed), False
        )
        input_grads: list[Tensor | None] = [None, None]
        weight_grads: list[Tensor | None] = [None] * 3
        bias_grads: list[Tensor | None] = [None] * 3
        for i, (spec, part) in enumerate(specs.projections(len(grad_dtypes) > 1)):
            input_grads[i], weight_grads[part], bias_grads[part] = linear.backward_pass(
                kernels,
                spec,
                [g.flatten(0, 1) for g in qkv_grads[part]],
                operands[part.start + i : part.stop + i + 1],  # each call's input comes first
                weights[part],
                biases[part],
                grad_dtypes[i],
                addend=residual_grad if i == 0 else None,
            )
        return None, None, *input_grads, *weight_grads, *bias_grads, *output_grads
