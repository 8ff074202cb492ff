"""A sliced linear's three products, as torch's matmul on views of the whole tensors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...memory import empty_in_same_order
from ..host import linear_sizes
from ..interface import LinearSpec
from .abilities import Abilities

aten = torch.ops.aten
_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}

# cuBLAS's fast 16-bit kernels need sizes that 8 divides. Below this many multiply-adds, the copies
# that pad the operands would cost more than they gain.
PADDED_WORK = 2**32


def block(x: Tensor, rows: int, cols: int) -> Tensor:
    """A matrix's leading block, by one operator where slicing takes two."""
    height, width = x.shape
    if height == rows and width == cols:
        return x
    is_inside = rows <= height and cols <= width
    return x.as_strided((rows, cols), x.stride()) if is_inside else x[:rows, :cols]


def operands(spec: LinearSpec, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    m, n, k = linear_sizes(spec)

    def cast_copy(whole: Tensor, rows: int) -> Tensor:
        if whole.dtype == spec.dtype:
            return whole
        narrow = empty_in_same_order(whole, spec.dtype)
        block(narrow, rows, k).copy_(block(whole, rows, k))
        return narrow

    return [cast_copy(x, m), *(cast_copy(weight, n) for weight in weights)]


def _multiply(
    abilities: Abilities, a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None
) -> None:
    """out = a @ b + addend, where `out` may be wider than the operands, and be the addend."""
    (m, k), n, dtype = a.shape, out.shape[1], a.dtype
    if dtype == torch.bfloat16 and not a.is_contiguous() and a.is_cpu and a.stride(1) == 1:
        a = a.contiguous()  # torch's AMX kernels read past a row's end, and NaN times 0 is NaN
    if m * n * k >= PADDED_WORK and abilities.is_gpu and dtype.itemsize == 2:
        # Only a dimension along which some matrix is stored matters, and never the tokens'.
        by_rows = a.stride(1) == 1
        more_m, more_k, more_n = 0 if by_rows else -m % 8, -k % 8 if by_rows else 0, -n % 8
        if more_m or more_k or more_n:
            a, b = _padded(a, more_m, more_k), _padded(b, more_k, more_n)
            return _finish(torch.mm(a, b, out=a.new_empty(len(a), b.size(1)))[:m, :n], out, addend)
    if out.dtype == dtype:
        torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
    elif not abilities.widens or out.dtype != torch.float32:
        _finish(torch.mm(a, b, out=a.new_empty(m, n)), out, addend)
    elif addend is None:
        torch.mm(a, b, out_dtype=torch.float32, out=out)
    else:
        torch.addmm(addend, a, b, out_dtype=torch.float32, out=out)


def _padded(x: Tensor, rows: int, cols: int) -> Tensor:
    if not rows and not cols:
        return x
    return F.pad(x, (0, cols, 0, rows)) if x.stride(1) == 1 else F.pad(x.T, (0, rows, 0, cols)).T


def _finish(product: Tensor, out: Tensor, addend: Tensor | None) -> None:
    out.copy_(product) if addend is None else torch.add(product, addend, out=out)


def forward(
    abilities: Abilities,
    spec: LinearSpec,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    slope: Tensor | None,
) -> None:
    """`slope` gets the activation's input, from which torch finds the gradient in one pass."""
    (m, n, k), activation = linear_sizes(spec), spec.activation
    x = block(x, m, k)
    for weight, bias, out in zip(weights, biases, outs, strict=True):
        if bias is not None:
            bias = bias if bias.numel() == n else bias[:n]
            bias = bias if bias.dtype == spec.dtype else bias.to(spec.dtype)
        out = block(out, m, n)
        before = out if slope is None else block(slope, m, n)
        _multiply(abilities, x, block(weight, n, k).t(), before, bias)
        if activation == "relu":
            torch.clamp_min(before, 0, out=out)
        elif activation == "silu":
            aten.silu.out(before, out=out)
        elif activation is not None:
            aten.gelu.out(before, approximate=_APPROXIMATIONS[activation], out=out)


def through_activation(activation: str | None, grad: Tensor, before: Tensor, out: Tensor) -> Tensor:
    assert activation is not None
    if activation == "relu":
        return aten.threshold_backward.grad_input(grad, before, 0, grad_input=out)
    if activation == "silu":
        return aten.silu_backward.grad_input(grad, before, grad_input=out)
    kind = _APPROXIMATIONS[activation]
    return aten.gelu_backward.grad_input(grad, before, approximate=kind, grad_input=out)


def input_grad(
    abilities: Abilities,
    spec: LinearSpec,
    grads: Sequence[Tensor],
    weights: Sequence[Tensor],
    x_grad: Tensor,
    slope: Tensor | None,
    addend: Tensor | None,
) -> None:
    assert slope is None or addend is None
    m, n, k = linear_sizes(spec)
    x_grad, addend = block(x_grad, m, k), None if addend is None else block(addend, m, k)
    for grad, weight in zip(grads, weights, strict=True):
        _multiply(abilities, block(grad, m, n), block(weight, n, k), x_grad, addend)
        addend = x_grad
    if slope is not None:
        through_activation(spec.input_activation, x_grad, block(slope, m, k), x_grad)


def parameter_grads(
    abilities: Abilities,
    spec: LinearSpec,
    grads: Sequence[Tensor],
    x: Tensor,
    weight_grads: Sequence[Tensor],
    bias_grads: Sequence[Tensor | None],
    add_to_weights: bool = False,
) -> None:
    m, n, k = linear_sizes(spec)
    x = block(x, m, k)
    # One launch clears them whole. Their margins alone would take three for each weight.
    partly_used = [g for g in bias_grads if g is not None and g.numel() != n]
    if not add_to_weights:
        partly_used += [g for g in weight_grads if g.shape != (n, k)]
    if partly_used:
        torch._foreach_zero_(partly_used)
    for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
        grad, weight_grad = block(grad, m, n), block(weight_grad, n, k)
        _multiply(abilities, grad.t(), x, weight_grad, weight_grad if add_to_weights else None)
        if bias_grad is not None:
            used = bias_grad if bias_grad.numel() == n else bias_grad[:n]
            torch.sum(grad, 0, dtype=used.dtype, out=used)
