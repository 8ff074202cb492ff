"""A fused linear layer and cross-entropy, in chunks of rows, so that no logits are stored."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import host, reference
from ..backends.interface import (
    IGNORED_LABEL,
    CrossEntropySpec,
    DivergenceSpec,
    Kernels,
    LinearSpec,
)
from ..memory import empty, empty_like
from ..size import Size, SizeLike, capacity
from .base.autograd import Context, keep, opaque_backward, traceable
from .base.checks import active_input, check_device, compute_dtype, is_readable, leading, needs_grad
from .base.registering import Flags, Kept, Operator, Tensors
from .linear import check_block

CHUNK_LOGITS = 2**25  # fewer would leave too little work for each pass over the weight
GPU_CHUNK_ROWS = 2048  # fewer would leave most of a card idle in the input's gradient


class Teacher(NamedTuple):
    """Another output layer and its input. The `share` of the loss is then the divergence from its
    logits, softened by the `temperature` and scaled by that squared. It gets no gradient."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    in_features: SizeLike | None = None
    share: float = 1.0
    temperature: float = 1.0


@traceable
def sliced_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    in_features: SizeLike | None = None,
    rows: SizeLike | None = None,
    teacher: Teacher | None = None,
) -> Tensor:
    """`F.cross_entropy(sliced_linear(x, weight, bias), labels)` in float32, as "mean" or "sum".

    Rows labelled -100 are left out; with no others, the loss is 0. A label out of range raises
    `IndexError`, or on a GPU, which checking would stall, makes the loss NaN.
    """
    dtype = compute_dtype({"x": x, "weight": weight, "bias": bias})
    check_device("labels", labels, x.device)
    if labels.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"labels must be int64 or int32, not {labels.dtype}")
    if labels.shape != x.shape[:-1]:
        raise ValueError(f"labels is {list(labels.shape)}, but x is {list(x.shape)}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    teacher = None if teacher is None else _checked(teacher, x, weight, rows)
    x, rows, in_features, _ = active_input("x", x, rows, in_features, "in_features")
    classes = check_block("", weight, bias, ("classes", None), ("in_features", in_features))
    labels = leading(labels.reshape(-1), 0, rows).long().contiguous()
    if isinstance(rows, Size):
        labels = labels.where(
            torch.arange(labels.size(0), device=x.device) < rows.value, IGNORED_LABEL
        )
    elif is_readable(labels):
        host.check_labels(labels, len(weight))

    spec, smoothing = LinearSpec(rows, in_features, classes, dtype), float(label_smoothing)
    kernels = backends.select(x.device, dtype)
    if kernels is None:
        loss_spec = _LossSpec(rows, in_features, classes, dtype, smoothing)
        if teacher is not None:
            loss_spec = loss_spec._replace(
                teacher_features=teacher.in_features,
                share=teacher.share,
                temperature=teacher.temperature,
            )
        teacher_inputs = (None, None, None) if teacher is None else teacher[:3]
        total = _operator(loss_spec, x, weight, bias, labels, *teacher_inputs)
    else:
        call = kernels, spec, smoothing, teacher, torch.is_grad_enabled()
        total = _CrossEntropy.apply(call, labels, x, weight, bias)
    return total if reduction == "sum" else total / (labels != IGNORED_LABEL).sum().clamp(min=1)


def _checked(
    teacher: Teacher, student_x: Tensor, student_weight: Tensor, rows: SizeLike | None
) -> Teacher:
    x, weight, bias, width, share, temperature = teacher
    if not torch.is_autocast_enabled(
        student_x.device.type
    ):  # a 16-bit student may have an fp32 teacher
        x, weight = x.to(student_x.dtype), weight.to(student_x.dtype)
        bias = None if bias is None else bias.to(student_x.dtype)
    compute_dtype({"x": student_x, "the teacher's x": x, "its weight": weight, "its bias": bias})
    if x.shape[:-1] != student_x.shape[:-1] or weight.shape[:1] != student_weight.shape[:1]:
        raise ValueError(
            f"the teacher's x and weight are {list(x.shape)} and {list(weight.shape)}, which "
            f"do not match {list(student_x.shape)} and {list(student_weight.shape)}"
        )
    if not (0 <= share <= 1 and temperature > 0):
        raise ValueError(
            f"a share is 0 to 1 and a temperature above 0, unlike {share} and {temperature}"
        )
    x, _, width, _ = active_input("the teacher's x", x.detach(), rows, width, "in_features")
    check_block("teacher's ", weight, bias, ("classes", None), ("in_features", width))
    bias = None if bias is None else bias.detach()
    return Teacher(x, weight.detach(), bias, width, float(share), float(temperature))


def _width(teacher: Teacher) -> SizeLike:
    assert teacher.in_features is not None
    return teacher.in_features


def _chunks(rows: SizeLike, classes: int, least: int) -> Iterator[tuple[slice, SizeLike]]:
    """Equal runs of the rows, each with the number in use. There is always a first one."""
    most = max(capacity(rows), 1)
    count = min(-(-most * max(classes, 1) // CHUNK_LOGITS), max(most // least, 1))
    step = -(-most // (16 * count)) * 16  # so that every chunk is aligned like the first
    for start in range(0, most, step):
        length = min(step, capacity(rows) - start)
        used = (
            Size((rows.value - start).clamp(0, length), length)
            if isinstance(rows, Size)
            else length
        )
        yield slice(start, start + length), used


def _with_padded_classes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight or bias with zeros up to a multiple of 64 classes. Their logits and gradients are
    zero, and a GPU's 16-bit products then load whole vectors."""
    padded = x.new_empty(len(x) + -len(x) % 64, *x.shape[1:], dtype=dtype)
    padded[: len(x)], padded[len(x) :] = x, 0
    return padded


def _operands(
    kernels: Kernels, spec: LinearSpec, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if len(weight) < capacity(spec.out_features):
        weight = _with_padded_classes(weight, spec.dtype)
        bias = None if bias is None else _with_padded_classes(bias, bias.dtype)
    x, weight = kernels.linear_operands(spec, x, [weight], True)
    return x, weight, bias


def _loss_and_grads(
    kernels: Kernels,
    spec: LinearSpec,
    smoothing: float,
    teacher: Teacher | None,
    labels: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    wanted: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss, and the float32 gradients of x, the weight and the bias."""
    classes, is_for_gpu = capacity(spec.out_features), kernels.is_for_gpu
    if is_for_gpu and spec.dtype != torch.float32:
        spec = spec._replace(out_features=classes + -classes % 64)
    kernels = kernels.for_product(spec, any(wanted))
    x, weight, bias = _operands(kernels, spec, *inputs)
    needed = wanted[0], any(wanted[1:]), wanted[2]
    x_grad, weight_grad, bias_grad = (
        empty_like(tensor, torch.float32) if need and tensor is not None else None
        for tensor, need in zip((x, weight, bias), needed, strict=True)
    )
    losses = x.new_zeros(len(x), dtype=torch.float32)
    chunks = list(_chunks(spec.rows, classes, GPU_CHUNK_ROWS if is_for_gpu else 1))
    buffer = empty((chunks[0][0].stop, len(weight)), spec.dtype, x.device)
    if teacher is not None:
        teacher_spec = spec._replace(in_features=_width(teacher))
        teacher_x, teacher_weight, teacher_bias = _operands(kernels, teacher_spec, *teacher[:3])
        divergences, teacher_buffer = torch.zeros_like(losses), empty_like(buffer)
    for part, rows in chunks:
        logits, chunk = buffer[: capacity(rows)], spec._replace(rows=rows)
        kernels.linear_forward(chunk, x[part], [weight], [bias], [logits], None)
        if teacher is not None:
            teacher_logits, teacher_chunk = (
                teacher_buffer[: len(logits)],
                teacher_spec._replace(rows=rows),
            )
            layer = [teacher_weight], [teacher_bias]
            kernels.linear_forward(teacher_chunk, teacher_x[part], *layer, [teacher_logits], None)
            both = logits[:, :classes], teacher_logits[:, :classes]
            divergence_spec = DivergenceSpec(rows, teacher.temperature, any(wanted))
            kernels.divergence(divergence_spec, *both, labels[part], divergences[part])
        loss_spec = CrossEntropySpec(rows, smoothing, any(wanted))
        kernels.cross_entropy(loss_spec, logits[:, :classes], labels[part], losses[part])
        if teacher is not None:
            logits.lerp_(teacher_logits, teacher.share)
        if x_grad is not None:
            kernels.linear_input_grad(chunk, [logits], [weight], x_grad[part], None, None)
        if weight_grad is not None:
            piece = bias_grad if bias_grad is None or not part.start else empty_like(bias_grad)
            adds = part.start > 0
            kernels.linear_parameter_grads(chunk, [logits], x[part], [weight_grad], [piece], adds)
            if adds and bias_grad is not None and piece is not None:
                bias_grad += piece
    unpadded = [
        g if g is None or len(g) == classes else g[:classes] for g in (weight_grad, bias_grad)
    ]
    total = losses.sum() if teacher is None else losses.sum().lerp(divergences.sum(), teacher.share)
    return total, [x_grad, *unpadded]


class _CrossEntropy(torch.autograd.Function):
    """The fused loss. It is a scalar, so forward finds the gradients and backward scales them."""

    @staticmethod
    def forward(
        ctx: Context,
        call: tuple[Kernels, LinearSpec, float, Teacher | None, bool],
        labels: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        kernels, spec, smoothing, teacher, for_backward = call
        keep(ctx, kernels, spec, smoothing, teacher)
        wanted = tuple(need and for_backward for need in ctx.needs_input_grad[2:])
        total, ctx.grads = _loss_and_grads(
            kernels, spec, smoothing, teacher, labels, (x, weight, bias), wanted
        )
        ctx.save_for_backward(labels, x, weight, bias)
        return total

    @staticmethod
    @opaque_backward
    def backward(ctx: Context, scale: Tensor) -> tuple[Tensor | None, ...]:
        labels, x, weight, bias = ctx.saved_tensors
        grads, ctx.grads = ctx.grads, None
        if grads is None:  # an earlier backward pass has used them up
            kernels, spec, smoothing, teacher = ctx.call
            wanted = ctx.needs_input_grad[2:]
            _, grads = _loss_and_grads(
                kernels, spec, smoothing, teacher, labels, (x, weight, bias), wanted
            )
        return None, None, *(None if grad is None else grad.mul_(scale) for grad in grads)


class _LossSpec(NamedTuple):
    rows: SizeLike
    in_features: SizeLike
    classes: SizeLike
    dtype: torch.dtype
    smoothing: float
    teacher_features: SizeLike | None = None
    share: float = 0.0
    temperature: float = 1.0

    @property
    def linear(self) -> LinearSpec:
        return LinearSpec(self.rows, self.in_features, self.classes, self.dtype)

    def teacher(
        self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Teacher | None:
        if x is None or weight is None:
            return None
        return Teacher(x, weight, bias, self.teacher_features, self.share, self.temperature)


_Inputs = tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None]


class _Operator(Operator[_LossSpec, _Inputs]):
    def reference(self, spec: _LossSpec, inputs: _Inputs) -> Tensor:
        logits, labels = reference.linear(spec.linear, *inputs[:3]), inputs[3]
        total = reference.cross_entropy(logits, labels, spec.smoothing)
        if (teacher := spec.teacher(*inputs[4:])) is None:
            return total
        teacher_spec = spec.linear._replace(in_features=_width(teacher))
        teacher_logits = reference.linear(teacher_spec, teacher.x, teacher.weight, teacher.bias)
        divergences = reference.divergences(logits, teacher_logits, labels, teacher.temperature)
        return total.lerp(divergences.sum(), teacher.share)

    def forward(self, kernels: Kernels, spec: _LossSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        call = spec.linear, spec.smoothing, spec.teacher(*inputs[4:])
        total, grads = _loss_and_grads(kernels, *call, inputs[3], inputs[:3], tuple(wanted[:3]))
        return total, *(grad for grad, want in zip(grads, wanted, strict=False) if want)

    def fake(self, spec: _LossSpec, wanted: Flags, inputs: _Inputs) -> Tensors:
        shapes = (x.shape for x, want in zip(inputs, wanted, strict=True) if want and x is not None)
        return [inputs[0].new_empty(shape, dtype=torch.float32) for shape in ((), *shapes)]

    def backward(
        self, kernels: Kernels, spec: _LossSpec, grad: Tensor, kept: Kept, inputs: _Inputs
    ) -> Tensors:
        rest = iter(kept)
        return [next(rest) * grad if needs_grad(x) else None for x in inputs]


_operator = _Operator(
    "cross_entropy",
    "Tensor x, Tensor weight, Tensor? bias, Tensor labels, "
    "Tensor? teacher_x, Tensor? teacher_weight, Tensor? teacher_bias",
    _LossSpec,
)
