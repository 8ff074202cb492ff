"""Each op on one MRPC batch. The baseline gets it padded; eHAT's two back ends get it packed."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ehat
import ehat_kernels as ek
from ehat.graphs import Recorder

from . import baseline
from .machine import DEVICE, ON_GPU
from .workload import draw_lengths, padding_mask

LENGTHS = draw_lengths(random.Random(0))
MASK = padding_mask(LENGTHS).to(DEVICE)
TOKENS = int(LENGTHS.sum())
OFFSETS = ek.Offsets(LENGTHS.tolist(), DEVICE)
SPACE = ehat.SearchSpace.load("ehat")
CALLS = 20 if ON_GPU else 1  # per round, so that a GPU's queue fills

passes = pytest.mark.parametrize("passes", ["forward", "forward+backward"])
linear_sizes = pytest.mark.parametrize(("k", "n"), [(360, 360), (540, 2048), (3072, 768)])


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def super_weight(k, n):
    return randn(3072 if n > 768 else 768, 3072 if k > 768 else 768)


def batches(count, width, dtype):
    """Padded tensors, and their real rows."""
    padded = [randn(*MASK.shape, width, dtype=dtype) for _ in range(count)]
    return padded, [x.detach()[MASK].requires_grad_() for x in padded]


def side(op, inputs, dtype, passes, backend="auto"):
    leaves, out_grad = [x for x in inputs if x.requires_grad], []

    def run(_):
        for _ in range(CALLS):
            with (
                ek.use_backend(backend),
                torch.set_grad_enabled(passes != "forward"),
                torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32),
            ):
                out = op(*inputs)
            if passes != "forward":
                out_grad[:] = out_grad or [torch.randn_like(out)]
                torch.autograd.grad(out, leaves, out_grad)

    return run


@pytest.fixture
def compare_op(dtype, compare_times, passes):
    def run(plain, padded, ours, packed, forward_flops=None):
        sides = {
            "baseline": side(plain, padded, dtype, passes),
            "torch": side(ours, packed, dtype, passes, "torch"),
            "ehat": side(ours, packed, dtype, passes),
        }
        flops = forward_flops and forward_flops * (1 if passes == "forward" else 3)
        compare_times(sides, 9, dtype, flops, calls=CALLS)

    return run


@passes
@linear_sizes
def test_linear(compare_op, dtype, k, n):
    parameters = super_weight(k, n), randn(3072)
    padded, packed = batches(1, k, dtype)
    compare_op(
        lambda *inputs: baseline.linear(*inputs, n),
        [*padded, *parameters],
        lambda *inputs: ek.sliced_linear(*inputs, n),
        [*packed, *parameters],
        2 * TOKENS * k * n,
    )


@linear_sizes
def test_three_matmuls(compare_cases, dtype, k, n):
    """A sliced linear's passes apart, on the same rows, for their share of the peak."""
    x, weight = randn(TOKENS, k, dtype=dtype), super_weight(k, n)
    bias, out_grad = randn(3072).detach(), randn(TOKENS, n, dtype=dtype).detach()

    def passes_of(op):
        @torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        def forward(x, weight):
            return op(x, weight, bias, n)

        def backward(leaf, out):
            return partial(torch.autograd.grad, out, leaf, out_grad, retain_graph=True)

        return {
            "forward": partial(forward, x.detach(), weight.detach()),
            "input gradient": backward(x, forward(x, weight.detach())),
            "weight gradient": backward(weight, forward(x.detach(), weight)),
        }

    def repeated(work):
        def run(_):
            for _ in range(CALLS):
                work()

        return run

    ours = passes_of(ek.sliced_linear)
    cases = {
        name: {"baseline": repeated(work), "ehat": repeated(ours[name])}
        for name, work in passes_of(baseline.linear).items()
    }
    compare_cases(cases, 15, dtype, 2 * TOKENS * k * n, calls=CALLS)


@pytest.mark.parametrize("rows", [1, 16, TOKENS])
@pytest.mark.parametrize(("k", "n"), [(540, 2048), (768, 3072)])
def test_library_matmul(compare_times, dtype, k, n, rows):
    """No padding and no cast: only the library's matmul against ours, on the same view."""
    inputs = randn(rows, k, dtype=dtype), randn(3072, 768, dtype=dtype), randn(3072, dtype=dtype)

    def repeated(op):
        @torch.no_grad()
        def run(_=None):
            for _ in range(CALLS):
                op(*inputs, n)

        if not ON_GPU:
            return run
        (recorder := Recorder(DEVICE)).warm_up(run)
        replay = recorder.capture(run)  # or Python's time would hide both kernels
        return lambda _: replay()

    with ek.use_backend(ek.active_backend(DEVICE)):  # on a GPU, `auto` would choose cuBLAS too
        sides = {"baseline": repeated(baseline.linear), "ehat": repeated(ek.sliced_linear)}
    compare_times(sides, 9, dtype, 2 * rows * k * n, calls=CALLS)


def attention_calls(heads, size, dtype):
    padded, packed = batches(3, heads * size, dtype)
    return (
        lambda *qkv: baseline.attention(*qkv, heads, MASK, 0.1),
        padded,
        lambda *qkv: ek.attention(*qkv, heads, offsets=OFFSETS, dropout=0.1),
        packed,
    )


@passes
@pytest.mark.parametrize(("heads", "size"), [(12, 45), (12, 64), (2, 384)])
def test_attention(compare_op, dtype, heads, size):
    compare_op(*attention_calls(heads, size, dtype), 4 * heads * size * int(LENGTHS.square().sum()))


@pytest.mark.parametrize("width", SPACE.hidden_sizes)
def test_head_sizes(compare_cases, dtype, width):
    """Attention with dropout, forward and backward, in every shape that the space has."""
    cases = {}
    for heads in (count for count in SPACE.num_heads if width % count == 0):
        plain, padded, ours, packed = attention_calls(heads, width // heads, dtype)
        cases[f"{heads} heads of {width // heads}"] = {
            "baseline": side(plain, padded, dtype, "forward+backward"),
            "ehat": side(ours, packed, dtype, "forward+backward"),
        }
    compare_cases(cases, 7, dtype, calls=CALLS)


@passes
def test_layer_norm(compare_op, dtype):
    (x,), (packed_x,) = batches(1, 540, dtype)
    (residual,), (packed_residual,) = batches(1, 540, torch.float32)
    parameters = randn(768), randn(768)
    compare_op(
        lambda x, residual, *p: baseline.layer_norm(residual + F.dropout(x, 0.1), *p, 1e-12),
        [x, residual, *parameters],
        lambda x, residual, *p: ek.sliced_layer_norm(x, *p, 1e-12, residual=residual, dropout=0.1),
        [packed_x, packed_residual, *parameters],
    )


@passes
@pytest.mark.parametrize("dtype", ["fp32"], indirect=True)
def test_embedding(compare_op):
    ids, table = torch.randint(30522, MASK.shape, device=DEVICE), randn(30522, 768)
    compare_op(
        lambda ids, table: F.embedding(ids, table)[..., :540],
        [ids, table],
        lambda ids, table: ek.sliced_embedding(ids, table, 540),
        [ids[MASK], table],
    )


@pytest.mark.parametrize("dtype", ["fp32"], indirect=True)
def test_adamw(compare_times, dtype):
    def stepper(kind, backend="auto", **options):
        shapes = [(768, 768), (768,)] * 4 + [(3072, 768), (3072,)] * 2
        parameters = [randn(*shape) for shape in shapes * 4]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer = kind(parameters, **options)
        return ek.use_backend(backend)(lambda _: optimizer.step())

    sides = {
        "baseline": stepper(torch.optim.AdamW, fused=True),
        "torch": stepper(ek.SlicedAdamW, "torch"),
        "ehat": stepper(ek.SlicedAdamW),
    }
    compare_times(sides, 9, dtype)
