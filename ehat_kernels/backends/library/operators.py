"""eHAT's fused ops from torch's operators, for a device on which its own kernels cannot run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...size import read
from .. import host, reference
from ..host import block, zero_outside
from ..interface import (
    IGNORED_LABEL,
    AdamWSpec,
    AdamWTensors,
    CrossEntropySpec,
    DivergenceSpec,
    Dropout,
    EmbeddingSpec,
    GateSpec,
    Kernels,
    NormSpec,
    RotarySpec,
)


def kept(seed: int, rate: float, x: Tensor) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(seed)
    return x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)


def _mask(dropout: Dropout, x: Tensor) -> tuple[Tensor, float]:
    """The elements that stay, and their factor."""
    rate, seed = host.read_dropout(dropout)
    return kept(seed, rate, x), 1 / (1 - rate) if rate < 1 else 0.0


def _leading(parameter: Tensor | None, width: int) -> Tensor | None:
    return None if parameter is None else parameter[:width].float()


def _norm_grads(spec: NormSpec, grad: Tensor, total: Tensor, gain: Tensor) -> Sequence[Tensor]:
    """Of the input, the gain and the bias."""
    if not spec.is_rms:
        _, *moments = torch.native_layer_norm(total, gain.shape, None, None, spec.eps)
        return torch.ops.aten.native_layer_norm_backward.default(
            grad, total, gain.shape, *moments, gain, gain, [True] * 3
        )
    scale = (total.square().mean(1, keepdim=True) + spec.eps).rsqrt()
    normed, scaled = total * scale, grad * host.read_width_scale(spec)
    along = (scaled * gain * normed).mean(1, keepdim=True)
    return (scaled * gain - normed * along) * scale, (scaled * normed).sum(0), grad.sum(0)


class TorchOperators(Kernels):
    """Every op but matmul and attention, from torch's operators. It serves `LibraryKernels`."""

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
        rows, width = read(spec.rows), read(spec.width)
        x = block(x, rows, width)
        base = None if residual is None else block(residual, rows, width).float()
        if spec.dropout is not None:
            mask, factor = _mask(spec.dropout, x)
            x = x.float() * mask * factor if base is None else base.addcmul(x, mask, value=factor)
        elif base is not None:
            x = base + x
        if total is not None:
            block(total, rows, width).copy_(x)
        parameters = _leading(weight, width), _leading(bias, width)
        if spec.is_rms:
            x = torch.rms_norm(x.float(), [width], parameters[0], spec.eps)
            x = x * host.read_width_scale(spec)
        else:
            x = torch.layer_norm(x.float(), [width], *parameters, spec.eps)
        block(out, rows, width).copy_(x)

    def layer_norm_backward(
        self,
        spec: NormSpec,
        grad: Tensor,
        total: Tensor,
        weight: Tensor | None,
        input_grads: tuple[Tensor, Tensor | None],
        parameter_grads: tuple[Tensor | None, Tensor | None],
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        grad, total = (block(x, rows, width).float().contiguous() for x in (grad, total))
        gain = total.new_ones(width) if weight is None else weight[:width].float()
        grad, *sums = _norm_grads(spec, grad, total, gain)
        x_grad, residual_grad = input_grads
        if residual_grad is not None:
            block(residual_grad, rows, width).copy_(grad)
        if spec.dropout is None:
            block(x_grad, rows, width).copy_(grad)
        else:
            self.dropout(spec.dropout, grad, block(x_grad, rows, width))
        for whole, used in zip(parameter_grads, sums, strict=True):
            if whole is not None:
                whole[:width] = used if rows else 0
                zero_outside(whole, width)

    def embedding_forward(
        self, spec: EmbeddingSpec, ids: Tensor, weight: Tensor, out: Tensor
    ) -> None:
        rows, width = read(spec.rows), read(spec.width)
        if ids.is_cpu:
            host.check_ids(ids[:rows], len(weight))
        block(out, rows, width).copy_(weight[:, :width].index_select(0, ids[:rows]))

    def embedding_backward(
        self, spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor
    ) -> None:
        rows = read(spec.rows)
        add_rows_in_order(spec, ids[:rows], block(grad, rows, read(spec.width)), weight_grad)

    def dropout(self, dropout: Dropout, x: Tensor, out: Tensor) -> None:
        mask, factor = _mask(dropout, x)
        torch.addcmul(x.new_zeros(()), x, mask, value=factor, out=out)

    def cross_entropy(
        self, spec: CrossEntropySpec, logits: Tensor, labels: Tensor, losses: Tensor
    ) -> None:
        rows, classes, smoothing = read(spec.rows), logits.size(1), spec.smoothing
        logits, labels = logits[:rows], labels[:rows, None]
        if labels.is_cpu:
            host.check_labels(labels, classes)
        counts, inside = labels != IGNORED_LABEL, labels.clamp(0, classes - 1)
        scores = logits.log_softmax(1, dtype=torch.float32)
        loss = (smoothing - 1) * scores.gather(1, inside)
        if smoothing:
            loss -= smoothing * scores.mean(1, keepdim=True)
        losses[:rows] = loss.where(labels == inside, torch.nan).where(counts, 0)[:, 0]
        if spec.with_grad:
            grad = scores.exp_().scatter_add_(1, inside, torch.full_like(loss, smoothing - 1))
            logits.copy_(grad.sub_(smoothing / classes) if smoothing else grad)
            logits.masked_fill_(~counts, 0)

    def divergence(
        self,
        spec: DivergenceSpec,
        logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor,
        losses: Tensor,
    ) -> None:
        rows, temperature = read(spec.rows), spec.temperature
        logits, teacher_logits, labels = logits[:rows], teacher_logits[:rows], labels[:rows]
        losses[:rows] = reference.divergences(logits, teacher_logits, labels, temperature)
        if spec.with_grad:
            p, q = ((x.float() / temperature).softmax(1) for x in (logits, teacher_logits))
            teacher_logits.copy_(((p - q) * temperature).where(labels[:, None] != IGNORED_LABEL, 0))

    def rotary(self, spec: RotarySpec, x: Tensor, cos_sin: Tensor, out: Tensor) -> None:
        out.copy_(reference.rotary(spec, x, cos_sin))

    def gate(
        self, spec: GateSpec, gate: Tensor, up: Tensor, product: Tensor, grads: Sequence[Tensor]
    ) -> None:
        factors = [x.detach().float().requires_grad_() for x in (gate, up)]
        with torch.set_grad_enabled(bool(grads)):
            whole = reference.gate(spec, *factors)
        product.copy_(whole.detach())
        if grads:
            torch._foreach_copy_([*grads[1:]], torch.autograd.grad(whole, factors, grads[0]))

    def adamw(self, spec: AdamWSpec, tensors: AdamWTensors) -> None:
        if spec.active_only:
            return reference.adamw(spec, tensors)
        params, grads, avgs, avg_sqs, steps = tensors
        if spec.found_inf is None:
            torch._foreach_add_(steps, 1)
        else:
            torch._foreach_add_(steps, [(spec.found_inf == 0).float().view(())] * len(steps))
        settings = {"beta1": spec.betas[0], "beta2": spec.betas[1], "eps": spec.eps}
        settings |= {"weight_decay": spec.weight_decay, "amsgrad": False, "maximize": False}
        scaling = {"lr": spec.lr, "grad_scale": spec.grad_scale, "found_inf": spec.found_inf}
        torch._fused_adamw_(params, grads, avgs, avg_sqs, [], steps, **settings, **scaling)  # type: ignore[call-overload]


def add_rows_in_order(spec: EmbeddingSpec, ids: Tensor, grad: Tensor, weight_grad: Tensor) -> None:
    """An embedding's gradient by torch's kernel, which sorts the ids and so repeats exactly."""
    padding_idx, (height, _), width = spec.padding_idx, weight_grad.shape, grad.size(1)
    weight_grad[:, :width] = torch.ops.aten.embedding_dense_backward.default(
        grad.float(), ids, height, -1 if padding_idx is None else padding_idx, False
    )
    zero_outside(weight_grad, height, width)
