"""What is particular to the library back end. The other files run it like any other."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ehat_kernels as ek
from ehat_kernels.backends import amx, library
from ehat_kernels.backends.library import abilities
from ehat_kernels.check.cases import check_fused_dropout
from ehat_kernels.check.compare import compare

from ..support.backends import DTYPES, HAS_GPU, LIBRARY, needs_triton, poison_outside
from ..support.gpu import DEVICE, forget_back_ends, gpu

on_the_library = pytest.mark.parametrize("kernels", LIBRARY, indirect=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.products = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[name := operator.overloadpacket.__name__] += 1
        if name in ("mm", "addmm"):
            self.products.append([x for x in args if torch.is_tensor(x)][-2:])
        return operator(*args, **(kwargs or {}))


@on_the_library
def test_products_read_the_super_weight_in_place(kernels, dtype):
    x, weight = kernels.randn(9, 16, dtype=dtype), kernels.randn(40, 32, dtype=dtype)
    with Calls() as calls:
        ek.sliced_linear(x.requires_grad_(), weight, None, 24).sum().backward()
    assert [b.data_ptr() for _, b in calls.products] == [weight.data_ptr()] * 2


@on_the_library
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gpus_large_products_are_padded_to_multiples_of_8(kernels, monkeypatch, transposed):
    monkeypatch.setattr(library.linear, "PADDED_WORK", 0)
    weight = poison_outside(kernels.randn(40, 32, scale=0.2), 21, 12)
    inputs = {"x": kernels.randn(16, 12), "bias": kernels.randn(40)}
    inputs["weight"] = weight.T.contiguous().T if transposed else weight
    op = partial(ek.sliced_linear, out_features=21, activation="gelu")
    kernels.compare(op, torch.bfloat16, **inputs)
    with Calls() as calls, torch.autocast(kernels.device, torch.bfloat16):
        op(**{name: x.requires_grad_() for name, x in inputs.items()}).sum().backward()
    sizes = {size for pair in calls.products for x in pair for size in x.shape}
    assert sizes == ({16, 24} if kernels.is_gpu else {16, 12, 21})


@on_the_library
@pytest.mark.parametrize("size", [24, 21])
@pytest.mark.parametrize("lengths", [[19, 6], [13, 13]])
def test_fused_dropout_is_the_same_in_both_passes(kernels, dtype, size, lengths):
    qkv = [kernels.randn(sum(lengths), size, dtype=dtype) for _ in range(3)]
    check_fused_dropout(kernels.name, lengths, *qkv)


@on_the_library
@pytest.mark.parametrize(
    ("lengths", "size", "dtype", "is_flash"),
    [
        ([3, 5], 45, torch.bfloat16, True),
        ([4, 4], 64, torch.bfloat16, False),
        ([3, 5], 384, torch.float16, False),
        ([3, 5], 64, torch.float32, False),
    ],
)
def test_only_ragged_16_bit_batches_take_flash_attention(kernels, lengths, size, dtype, is_flash):
    x = kernels.randn(8, 2 * size, dtype=dtype)
    with Calls() as calls:
        ek.attention(x, x, x, 2, offsets=ek.Offsets(lengths, x.device))
    assert calls.counts["_flash_attention_forward"] == (is_flash and kernels.is_gpu)


@on_the_library
@pytest.mark.parametrize("lengths", [[3, 5], [4, 4]])
@pytest.mark.parametrize("is_masked", [False, True])
def test_grouped_keys_are_never_copied_for_each_query_head(kernels, dtype, lengths, is_masked):
    class KeyHeads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attention" in operator.__name__:
                seen.append(args[1].size(1))
            assert "softmax" not in operator.__name__, "SDPA's unfused kernel copies them"
            return operator(*args, **(kwargs or {}))

    seen, inputs = [], {"q": kernels.randn(8, 48, dtype=dtype)}
    inputs |= {name: kernels.randn(8, 16, dtype=dtype) for name in "kv"}
    options = {"offsets": ek.Offsets(lengths, kernels.device), "causal": True}
    options["key_mask"] = kernels.tensor([True] * 7 + [False]) if is_masked else None
    op = partial(ek.attention, num_heads=6, num_key_heads=2, **options)
    kernels.compare(op, **inputs)
    with KeyHeads():
        op(**inputs)
    assert set(seen) == {2}


@on_the_library
def test_a_checkpointed_layer_runs_twice_and_repeats_its_mask(kernels):
    x, runs = kernels.randn(8, 16, dtype=torch.bfloat16).requires_grad_(), []
    weights, offsets = [x.detach().repeat(2, 1) / 4] * 4, ek.Offsets([3, 5], x.device)

    def layer(x):
        runs.append(1)
        x = ek.sliced_multi_head_attention(x, weights, None, 2, offsets=offsets, dropout=0.3)
        return ek.sliced_feed_forward(x, weights[:2])

    grads = []
    for run in layer, partial(checkpoint, layer, use_reentrant=False):
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(run(x).square().sum(), x))
    assert len(runs) == 1 + 2
    torch.testing.assert_close(*grads)


def test_a_widening_product_is_used_only_if_it_works(monkeypatch):
    device = torch.device(DEVICE)
    assert abilities.widens(device)
    monkeypatch.setattr(torch, "addmm", lambda *_, out_dtype, out: out)
    assert not abilities.widens(device)


@needs_triton
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
def test_auto_on_a_gpu_gives_the_library_large_calls_that_the_host_knows(
    monkeypatch, on_host, is_large
):
    if is_large:
        monkeypatch.setattr(library, "_LARGE_PRODUCT", 9 * 16 * 16)
        monkeypatch.setattr(library, "_LARGE_ATTENTION", 9 * 16 * 5)
    x, weight = (torch.randn(n, 16, dtype=torch.float16, device=DEVICE) / 4 for n in (9, 16))
    offsets = ek.Offsets([4, 5], DEVICE)
    options = {"offsets": offsets, "rows": 9}
    if not on_host:
        options = {"offsets": offsets.values, "rows": ek.Size(offsets.values[-1], 9)}

    def op(x, weight):
        return ek.sliced_multi_head_attention(x, [weight] * 4, None, 2, **options)

    with gpu():
        compare(op, {"x": x, "weight": weight}, "auto")
        with Calls() as calls:
            op(x, weight)
    assert len(calls.products) == 4 * (on_host and is_large)
    assert any("attention" in name for name in calls.counts) == (on_host and is_large)


@pytest.mark.parametrize("rows", [amx.AMX_ROWS - 1, amx.AMX_ROWS])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_auto_on_amx_gives_the_library_its_bf16_products(monkeypatch, request, rows, dtype):
    monkeypatch.setattr(amx, "has_amx", lambda: True)
    request.addfinalizer(forget_back_ends)
    forget_back_ends()
    inputs = {"x": torch.randn(rows, 12), "up": torch.randn(24, 16), "down": torch.randn(16, 24)}
    inputs["bias"] = torch.randn(24)

    def op(x, up, down, bias):
        norm = ek.AddNorm(None, None)
        return ek.sliced_feed_forward(x, (up, down), (bias, None), 20, add_norm=norm)

    compare(op, inputs, "auto", torch.bfloat16)
    for name in "auto", "cpu":
        with Calls() as calls, ek.use_backend(name):
            op(*(x.to(dtype) for x in inputs.values()))
        suits_amx = rows >= amx.AMX_ROWS and dtype == torch.bfloat16
        assert bool(calls.products) == (name == "auto" and suits_amx)


@pytest.mark.parametrize("is_permitted", [False, True])
def test_amx_counts_only_with_the_systems_permission(monkeypatch, is_permitted):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_permitted)
    assert amx.has_amx() == is_permitted


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_this_card_has_all_that_the_library_can_use():
    assert all(abilities.abilities_of(torch.device("cuda", 0)))
