"""Small calls that between them reach every kernel, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import ehat_kernels as ek

from .compare import assert_accurate, compare

Check = Callable[[], object]


def checks(backend: str, device: str, dtype: torch.dtype) -> Iterator[tuple[str, Check]]:
    """Each check raises if it fails. Some kernels have several."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def size(value: int, capacity: int, multiple: int = 1) -> ek.Size:
        return ek.Size(torch.tensor(value, dtype=torch.int32, device=device), capacity, multiple)

    def case(op: Callable[..., Tensor], **inputs: Tensor) -> Check:
        return partial(compare, op, inputs, backend)

    # Widths that are multiples of 8, of 4 and of nothing take different loops.
    weight, bias = randn(144, 96, scale=0.1), randn(144)
    for rows, n, k in (150, 136, 88), (70, 60, 44), (37, 111, 59):
        op = partial(ek.sliced_linear, out_features=n, activation="gelu")
        yield "linear", case(op, x=randn(rows, k), weight=weight, bias=bias)
    for rows in 1, 3, 16:
        op = partial(ek.sliced_linear, out_features=21)
        yield "linear, few rows", case(op, x=randn(rows, 59), weight=weight, bias=bias)

    def sized_linear(x: Tensor, weight: Tensor) -> Tensor:
        x, sizes = F.pad(x, (0, 52, 0, 10), value=torch.nan), (size(60, 144, 4), size(44, 96, 4))
        out = ek.sliced_linear(x, weight, None, sizes[0], in_features=sizes[1], rows=size(70, 80))
        return out[:70, :60]

    yield "linear, device sizes", case(sized_linear, x=randn(70, 44), weight=weight)

    # Odd 16-bit heads over 128 are where Triton has miscompiled for Hopper.
    offsets = torch.tensor([0, 70, 70, 75], device=device)
    for heads, head_size in (2, 45), (1, 135):
        op = partial(ek.attention, num_heads=heads, offsets=offsets, dropout=0.1)
        yield "attention", case(op, **{name: randn(75, heads * head_size) for name in "qkv"})
    for head_size in 45, 64:
        op = partial(ek.attention, num_heads=2, key_length=size(19, 24), causal=True, window=17)

        def step(q: Tensor, k: Tensor, v: Tensor, op: Callable[..., Tensor] = op) -> Tensor:
            return op(q, *(F.pad(x, (0, 0, 0, 5), value=torch.nan) for x in (k, v)))

        cache = {name: randn(2, 19, 2 * head_size) for name in "kv"}
        yield "attention, one step", case(step, q=randn(2, 1, 2 * head_size), **cache)

    norm = {"x": randn(9, 59), "residual": randn(9, 59), "weight": randn(64), "bias": randn(64)}
    yield "layer norm", case(partial(ek.sliced_layer_norm, dropout=0.1), **norm)
    ids = torch.tensor([5, 0, 5, 143], device=device)
    yield (
        "embedding",
        case(partial(ek.sliced_embedding, ids, width=59, padding_idx=0), weight=weight),
    )
    labels, table = torch.tensor([5, -100, 4998, 0], device=device), randn(4999, 24, scale=0.3)
    op = partial(ek.sliced_cross_entropy, bias=None, labels=labels, label_smoothing=0.1)
    yield "cross-entropy", case(op, x=randn(4, 20), weight=table)
    yield "dropout", case(partial(ek.dropout, rate=0.3), x=randn(5, 59))
    yield "AdamW", partial(_check_adamw, backend, weight, randn(144, 96).abs() + 0.1)


def _check_adamw(backend: str, start: Tensor, grad: Tensor) -> None:
    def stepped(kind: Callable[..., torch.optim.Optimizer], dtype: torch.dtype) -> Tensor:
        param = torch.nn.Parameter(start.to(dtype, copy=True))
        param.grad, optimizer = grad.to(dtype), kind([param], lr=0.1, betas=(0.9, 0.9), eps=1e-4)
        for _ in range(2):
            optimizer.step()
        return param.detach()

    with ek.use_backend(backend):
        got = stepped(ek.SlicedAdamW, start.dtype)
    plain, exact = (stepped(torch.optim.AdamW, dtype) for dtype in (start.dtype, torch.float64))
    assert_accurate("the parameter", got, plain, exact, start.dtype)
