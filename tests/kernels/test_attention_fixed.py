"""Triton's kernel for a fixed head size, on lengths that have interior tiles and edge tiles."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ehat_kernels as ek

from ..support.backends import TRITON, restride
from .test_attention import offsets, packed, padded

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
FIXED, GENERAL = "fixed_attention_kernel", "attention_kernel"


@pytest.fixture
def launched():
    """The names of attention's kernels, one for each launch."""
    from ehat_kernels.backends.triton.attention import launchers

    def noting(name):
        kernel = getattr(launchers, name)
        return lambda *args, **options: (names.append(name), kernel(*args, **options))

    names = []
    with mock.patch.multiple(launchers, **{name: noting(name) for name in (FIXED, GENERAL)}):
        yield names


@pytest.fixture
def compare(backend, launched):
    """Also checks that each pass was one launch of the fixed-head kernel."""

    def run(op, **inputs):
        launched.clear()
        results = backend.compare(op, **inputs)
        assert launched == [FIXED] * 3
        return results

    return run


@pytest.mark.parametrize(("queries", "keys"), [(140, 270), (270, 140), (1, 130)])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, 195), (False, 100), (False, 9)]
)
def test_every_reach(backend, compare, queries, keys, causal, window):
    op = partial(ek.attention, num_heads=1, causal=causal, window=window)
    compare(op, **padded(backend, 1, queries, keys, 32, torch.float16))


@pytest.mark.parametrize("length", [63, 64, 65, 128])
@pytest.mark.parametrize("window", [None, 64, 65, 127])
def test_limits_that_meet_a_tiles(backend, compare, length, window):
    op = partial(ek.attention, num_heads=1, causal=length > 64, window=window, scale=0.02)
    compare(op, **padded(backend, 1, length, 128, 32, torch.float16))


@both_dtypes
@pytest.mark.parametrize("size", [32, 64, 80, 128])
def test_a_packed_batch_as_a_graph_runs_it(backend, compare, dtype, size):
    """Counts and scalars are on the device, and all that they leave out is NaN."""
    cuts = {
        "offsets": offsets(backend, [135, 0, 4, 2]),
        "key_offsets": offsets(backend, [150, 3, 0, 7], torch.int64),
    }
    mask = torch.ones(165, dtype=torch.bool, device=backend.device)
    mask[[70, 149, 155]] = False

    def op(q, k, v):
        q, k, v = (F.pad(x, (0, size, 0, 5), value=torch.nan) for x in (q, k, v))
        options = {"scale": backend.tensor(0.1), "dropout": backend.tensor(0.2), "causal": True}
        heads = {"num_heads": backend.size(2, 3), "num_key_heads": backend.size(1, 2)}
        out = ek.attention(q, k, v, head_size=size, key_mask=mask, **heads, **cuts, **options)
        return out[:141, : 2 * size]

    inputs = packed(backend, 141, 160, size, dtype)
    inputs["k"][~mask[:160]] = inputs["v"][~mask[:160]] = torch.nan
    compare(op, **inputs | {"q": backend.randn(141, 2 * size, dtype=dtype)})


@both_dtypes
def test_groups_of_a_padded_batch_in_wider_buffers(backend, compare, dtype):
    def op(q, kv):
        k, v = F.pad(kv, (8, 0, 0, 4), value=torch.nan)[..., 8:].chunk(2, -1)
        options = {"key_length": backend.size(70, 74), "dropout": 0.1}
        return ek.attention(q, k, v, 4, num_key_heads=2, **options)

    compare(op, q=backend.randn(2, 9, 128, dtype=dtype), kv=backend.randn(2, 70, 128, dtype=dtype))


@both_dtypes
@pytest.mark.parametrize("window", [None, 170])
def test_masked_keys_may_be_nan_anywhere(backend, compare, dtype, window):
    inputs = padded(backend, 4, 70, 200, 32, dtype)
    mask = torch.ones(4, 200, dtype=torch.bool, device=backend.device)
    mask[0, :150] = mask[1] = mask[2, 127] = mask[3, 95::3] = False
    inputs["k"][~mask] = inputs["v"][~mask] = torch.nan
    op = partial(ek.attention, num_heads=1, key_mask=mask, causal=True, window=window)
    got = compare(op, **inputs)
    assert not got["output 0"][1].any() and not got["output 0"][0, :20].any()
    assert not got["k's gradient"][~mask].any() and not got["v's gradient"][~mask].any()


def test_a_masked_key_after_more_than_a_thousand(backend, compare):
    inputs = padded(backend, 1, 2, 1200, 32, torch.float16)
    mask = torch.arange(1200, device=backend.device)[None] != 1100
    inputs["v"][~mask] = torch.nan
    compare(partial(ek.attention, num_heads=1, key_mask=mask), **inputs)


def test_keys_behind_every_window_may_be_nan(backend, compare):
    inputs = padded(backend, 1, 2, 100, 32, torch.float16)
    inputs["k"][:, :19] = inputs["v"][:, :19] = torch.nan
    compare(partial(ek.attention, num_heads=1, causal=True, window=80), **inputs)


def test_nan_in_a_visible_key_is_not_hidden(backend):
    q, k, v = padded(backend, 1, 3, 70, 32, torch.float16).values()
    k[0, 1, 0] = torch.nan
    assert ek.attention(q, k, v, 1).isnan().all()


@both_dtypes
@pytest.mark.parametrize("scale", [1.0, -1.0, 0.0])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # masked keys' rows overflow, and are dropped
def test_scores_far_from_zero_under_any_scale(backend, compare, dtype, scale):
    inputs = {name: x.round() for name, x in padded(backend, 1, 5, 9, 32, dtype).items()}
    inputs["q"][..., 0], inputs["k"][..., 0] = 256, -256
    mask = torch.arange(9, device=backend.device)[None] > 1
    compare(partial(ek.attention, num_heads=1, scale=scale, key_mask=mask), **inputs)


@both_dtypes
def test_one_key_leaves_no_gradient_for_the_scores(backend, compare, dtype):
    op = partial(ek.attention, num_heads=1, dropout=0.3)
    got = compare(op, **padded(backend, 1, 40, 1, 64, dtype))
    assert got["q's gradient"].abs().max() < 1e-4


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (3, 2), (2, 0), (0, 1), (99, 99)])
def test_counts_that_disagree_stay_inside_the_tensors(backend, heads, key_heads):
    from ehat_kernels.backends.interface import UNLIMITED, AttentionSpec
    from ehat_kernels.backends.triton.attention import launchers

    def guarded(width, value):
        buffer = torch.full((3, 5, width), torch.nan, dtype=torch.float16, device=backend.device)
        buffer[1] = value
        return buffer

    counts = backend.size(heads, 8), backend.size(128, 128)
    spec = AttentionSpec(*counts, None, None, 5, None, UNLIMITED, UNLIMITED, None, None)
    spec = spec._replace(key_heads=backend.size(key_heads, 8), head_size=32)
    qkv = [guarded(width, 1)[1:2] for width in (128, 64, 64)]
    buffers = [guarded(width, 0) for width in (128, 128, 64, 64)]
    (out, *grads), stats = (x[1:2] for x in buffers), backend.randn(8, 2, 5)
    launchers.attention_forward(spec, qkv, out, stats)
    launchers.attention_backward(spec, qkv, out, stats, qkv[0], grads, None)
    for buffer in buffers:
        assert buffer[1].isfinite().all() and buffer[::2].isnan().all()


@pytest.mark.parametrize("general_pass", ["attention_forward", "attention_backward"])
def test_the_kernels_share_their_statistics(backend, launched, general_pass):
    from ehat_kernels.backends.triton import TritonKernels
    from ehat_kernels.backends.triton.attention import launchers

    def unaligned(self, spec, qkv, *rest):
        getattr(launchers, general_pass)(spec, [restride(x, "offset") for x in qkv], *rest)

    mask = torch.arange(70, device=backend.device)[None] > 3
    op = partial(ek.attention, num_heads=1, causal=True, key_mask=mask, dropout=0.1)
    with mock.patch.object(TritonKernels, general_pass, unaligned):
        backend.compare(op, **padded(backend, 1, 70, 70, 32, torch.bfloat16))
    assert set(launched) == {FIXED, GENERAL}


@pytest.mark.parametrize(
    ("size", "dtype", "on_device", "variant"),
    [
        (64, torch.bfloat16, False, "head 64"),
        (96, torch.float16, True, "head 128"),
        (96, torch.float16, False, "aligned"),
        (256, torch.float16, True, "aligned"),
        (45, torch.float16, True, "any"),
        (64, torch.float32, True, "any"),
    ],
)
def test_a_call_is_one_launch_with_the_row_named_for_it(
    backend, launched, size, dtype, on_device, variant
):
    from ehat_kernels.backends.triton import tiles
    from ehat_kernels.backends.triton.attention import blocks

    assert blocks.variant(size, dtype, on_device=on_device) == variant
    row = f"attention forward, {variant}"
    q = backend.randn(1, 2, 8 * size, dtype=dtype)
    with mock.patch.dict(tiles.table(q.device), {row: blocks.DEFAULTS[row]}, clear=True):
        ek.attention(q, q, q, backend.size(1, 8) if on_device else 1, head_size=size)
    assert launched == [FIXED if variant.startswith("head") else GENERAL]


def test_every_candidate_block(backend, compare):
    from ehat_kernels.backends.triton import tiles
    from ehat_kernels.backends.triton.attention import blocks

    inputs = padded(backend, 1, 140, 290, 32, torch.float16)
    mask = torch.arange(290, device=backend.device)[None] % 133 < 132
    rows = [f"attention {name}, head 32" for name in blocks.PASSES]
    assert all(blocks.DEFAULTS[row] in blocks.CANDIDATES[row] for row in rows)
    for block in {block[:2]: block for block in blocks.CANDIDATES[rows[0]]}.values():
        with mock.patch.dict(tiles.table(inputs["q"].device), dict.fromkeys(rows, block)):
            compare(partial(ek.attention, num_heads=1, causal=True, key_mask=mask), **inputs)
