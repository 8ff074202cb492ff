"""Small calls that between them reach every kernel, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import ehat_kernels as ek

from .compare import assert_accurate, compare, outputs_and_grads
from .layer_case import check_recorded_layer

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
    if dtype != torch.float32:  # fp32 operands are cast to 16 bits
        op = partial(ek.sliced_linear, out_features=60)
        for stored in weight.float(), weight.T.contiguous().T.float():
            inputs = {"x": randn(70, 44).float(), "weight": stored}
            yield "linear, autocast", partial(compare, op, inputs, backend, dtype)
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
    for heads, head_size in (2, 45), (1, 135), (2, 64):
        op = partial(ek.attention, num_heads=heads, offsets=offsets, dropout=0.1)
        yield "attention", case(op, **{name: randn(75, heads * head_size) for name in "qkv"})
    lengths = ek.Offsets([70, 5], device)
    for head_size, causal in (45, False), (64, True):
        op = partial(ek.attention, num_heads=2, offsets=lengths, causal=causal)
        yield "attention, ragged", case(op, **{name: randn(75, 2 * head_size) for name in "qkv"})
    for head_size in 45, 64:
        op = partial(ek.attention, num_heads=2)
        packed = {name: randn(75, 2 * head_size) for name in "qkv"}
        by_distance = case(partial(op, offsets=lengths), relative_bias=randn(3, 21), **packed)
        yield "attention, bias", by_distance
    padded = {name: randn(2, 9, 90) for name in "qkv"}
    yield "attention, bias", case(op, bias=randn(2, 9, 9), **padded)
    if dtype != torch.float32:
        yield from _fixed_head_cases(case, randn, size, device)
    if backend.startswith("library"):
        qkv = [randn(25, 24) for _ in range(3)]
        yield "attention, own dropout", partial(check_fused_dropout, backend, [19, 6], *qkv)
    for head_size in 45, 64:
        op = partial(ek.attention, num_heads=2, key_length=size(19, 24), causal=True, window=17)

        def step(q: Tensor, k: Tensor, v: Tensor, op: Callable[..., Tensor] = op) -> Tensor:
            return op(q, *(F.pad(x, (0, 0, 0, 5), value=torch.nan) for x in (k, v)))

        cache = {name: randn(2, 19, 2 * head_size) for name in "kv"}
        yield "attention, one step", case(step, q=randn(2, 1, 2 * head_size), **cache)

    norm = {"x": randn(9, 59), "residual": randn(9, 59), "weight": randn(64), "bias": randn(64)}
    yield "layer norm", case(partial(ek.sliced_layer_norm, dropout=0.1), **norm)
    yield from _llama_cases(case, randn, size, lengths)
    ids = torch.tensor([5, 0, 5, 143], device=device)
    op = partial(ek.sliced_embedding, ids, width=59, padding_idx=0)
    yield "embedding", case(op, weight=weight)
    labels, table = torch.tensor([5, -100, 4998, 0], device=device), randn(4999, 24, scale=0.3)
    op = partial(ek.sliced_cross_entropy, bias=None, labels=labels, label_smoothing=0.1)
    yield "cross-entropy", case(op, x=randn(4, 20), weight=table)

    teacher_inputs = randn(4, 24), randn(4999, 24, scale=0.3)

    def distilled(x: Tensor, weight: Tensor) -> Tensor:
        teacher = ek.Teacher(
            teacher_inputs[0].to(x), teacher_inputs[1].to(x), share=0.7, temperature=2.0
        )
        return ek.sliced_cross_entropy(x, weight, None, labels, teacher=teacher)

    yield "divergence", case(distilled, x=randn(4, 20), weight=table)
    yield "dropout", case(partial(ek.dropout, rate=0.3), x=randn(5, 59))
    yield "a recorded layer", partial(check_recorded_layer, backend, randn)
    yield "AdamW", partial(_check_adamw, backend, weight, randn(144, 96).abs() + 0.1)


def _fixed_head_cases(
    case: Callable[..., Check],
    randn: Callable[..., Tensor],
    size: Callable[..., ek.Size],
    device: str,
) -> Iterator[tuple[str, Check]]:
    """Long enough for the loops over interior tiles to go round their pipelines' buffers."""
    for head_size in 32, 128:
        inputs = {name: randn(1, 200, head_size) for name in "qkv"}
        yield "attention, fixed head", case(partial(ek.attention, num_heads=1), **inputs)

    offsets = torch.tensor([0, 330, 330, 335], device=device)
    key_mask = torch.arange(335, device=device) != 270

    def as_in_a_graph(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.masked_fill(~key_mask[:, None], torch.nan) for x in (k, v))
        q, k, v = (F.pad(x, (0, 64), value=torch.nan) for x in (q, k, v))
        out = ek.attention(
            q,
            k,
            v,
            size(2, 3),
            num_key_heads=size(1, 2),
            head_size=64,
            offsets=offsets,
            key_mask=key_mask,
            causal=True,
        )
        return out[:, :128]

    keys = {name: randn(335, 64) for name in "kv"}
    yield "attention, fixed head", case(as_in_a_graph, q=randn(335, 128), **keys)


def _llama_cases(
    case: Callable[..., Check],
    randn: Callable[..., Tensor],
    size: Callable[..., ek.Size],
    lengths: ek.Offsets,
) -> Iterator[tuple[str, Check]]:
    norm = partial(ek.sliced_rms_norm, full_width=64)
    yield "RMS norm", case(norm, x=randn(9, 59), weight=randn(64))
    for half in 5, 32:
        angles = randn(9, half).float()
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        yield "rotary", case(partial(ek.rotary, turns=cos_sin), x=randn(9, 6 * half))

    def gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return ek.sliced_gated_feed_forward(x, [gate, up, down], None, 60)

    weights = {name: randn(64, 64, scale=0.1) for name in ("gate", "up", "down")}
    yield "gated FFN", case(gated, x=randn(37, 44), **weights)
    for head_size in 45, 64:
        op = partial(ek.attention, num_heads=4, num_key_heads=2, causal=True, window=40)
        keys = {name: randn(75, 2 * head_size) for name in "kv"}
        packed = case(partial(op, offsets=lengths), q=randn(75, 4 * head_size), **keys)
        yield "attention, grouped", packed
    keys = {name: randn(2, 19, 128) for name in "kv"}
    step = partial(op, num_key_heads=size(2, 2), window=17)
    yield "attention, grouped", case(step, q=randn(2, 1, 256), **keys)


def check_fused_dropout(backend: str, lengths: list[int], q: Tensor, k: Tensor, v: Tensor) -> None:
    """For a mask that only the back end knows. Equal scores and one-hot values reveal it, and the
    same seed must then give it in both passes."""
    rate, width = 0.3, q.size(1)
    op = partial(ek.attention, num_heads=1, offsets=ek.Offsets(lengths, q.device), dropout=rate)
    one_hot = torch.cat([torch.eye(length, width) for length in lengths]).to(v)
    shown = outputs_and_grads(op, {"q": q * 0, "k": k, "v": one_hot}, backend)["output 0"]
    masks = [rows[:, : len(rows)] != 0 for rows in shown.split(lengths)]
    share = sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
    if abs(share - (1 - rate)) > 0.1:
        raise AssertionError(f"a dropout of {rate} keeps {share:.2f} of the weights")

    def by_hand(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pieces = zip(masks, *(x.split(lengths) for x in (q, k, v)), strict=True)
        scale = width**-0.5
        mixed = [((q @ k.T * scale).softmax(1) * mask) @ v for mask, q, k, v in pieces]
        return torch.cat(mixed) / (1 - rate)

    inputs = {"q": q, "k": k, "v": v}
    got, plain = outputs_and_grads(op, inputs, backend), outputs_and_grads(by_hand, inputs, "torch")
    exact = outputs_and_grads(by_hand, {name: x.double() for name, x in inputs.items()}, "torch")
    for name in got:
        assert_accurate(name, got[name], plain[name], exact[name], q.dtype)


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
