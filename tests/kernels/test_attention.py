from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import ehat_kernels as ek

from ..support.backends import DTYPES, LAYOUTS, restride

SPACE_HEAD_SIZES = sorted(
    {h // a for h in (360, 480, 540, 600, 768) for a in (2, 4, 6, 8, 10, 12) if h % a == 0}
)


def padded(backend, batch, queries, keys, width, dtype=torch.float32):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: backend.randn(batch, n, width, dtype=dtype) for name, n in lengths.items()}


def packed(backend, queries, keys, width, dtype=torch.float32):
    return {name: x[0] for name, x in padded(backend, 1, queries, keys, width, dtype).items()}


def offsets(backend, lengths, dtype=torch.int32):
    return backend.tensor([0, *accumulate(lengths)], dtype)


def by_definition(q, k, v, heads, *, key_mask, causal, window, scale):
    """One query of one head at a time, sharing nothing with the reference."""
    out, size = torch.zeros_like(q), q.size(1) // heads
    for i in range(len(q)):
        position = i + len(k) - len(q)
        seen = [j for j in range(len(k)) if key_mask[j] and abs(position - j) < window]
        seen = [j for j in seen if not causal or j <= position]
        for head in range(heads if seen else 0):
            channels = slice(head * size, (head + 1) * size)
            weights = (k[seen, channels] @ q[i, channels] * scale).softmax(0)
            out[i, channels] = weights @ v[seen, channels]
    return out


@pytest.mark.parametrize(("size", "keys", "window"), [(64, 37, None), (45, 20, 7), (3, 1, None)])
def test_one_query_as_in_a_decoding_step(kernels, dtype, size, keys, window):
    mask = kernels.randn(3, keys) > -0.7
    mask[2] = False
    op = partial(ek.attention, num_heads=2, key_mask=mask, causal=True, window=window)
    kernels.compare(op, **padded(kernels, 3, 1, keys, 2 * size, dtype))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [3, 100])
def test_follows_the_definition(backend, causal, window):
    query_lengths, key_lengths = [5, 0, 7, 2, 3], [9, 2, 4, 0, 3]
    q, k, v = packed(backend, 17, 18, 10).values()
    mask = backend.randn(18) > -0.7
    options = {"causal": causal, "window": window, "scale": 0.7}
    got = ek.attention(
        q,
        k,
        v,
        2,
        offsets=offsets(backend, query_lengths),
        key_offsets=offsets(backend, key_lengths, torch.int64),
        key_mask=mask,
        **options,
    )
    pieces = zip(q.split(query_lengths), *(x.split(key_lengths) for x in (k, v, mask)), strict=True)
    expected = [by_definition(q, k, v, 2, key_mask=m, **options) for q, k, v, m in pieces]
    torch.testing.assert_close(got, torch.cat(expected))


def test_equals_sdpa(backend):
    q, k, v = padded(backend, 2, 6, 6, 12).values()
    split = [x.view(2, 6, 3, 4).transpose(1, 2) for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*split, is_causal=True).transpose(1, 2).flatten(2)
    torch.testing.assert_close(ek.attention(q, k, v, 3, causal=True), expected)


@pytest.mark.parametrize("size", [1, 2, 17, *SPACE_HEAD_SIZES, 511, 512, 768])
def test_head_sizes(kernels, dtype, size):
    op = partial(ek.attention, num_heads=2, offsets=offsets(kernels, [11]), dropout=0.2)
    kernels.compare(op, **packed(kernels, 11, 11, 2 * size, dtype))


def test_every_head_size_up_to_512(kernels):
    if kernels.is_interpreted:
        pytest.skip("too slow in the interpreter, where test_head_sizes covers the chunk edges")
    for size in range(1, 513):
        kernels.compare(partial(ek.attention, num_heads=2), **padded(kernels, 1, 5, 7, 2 * size))


@pytest.mark.parametrize(("queries", "keys"), [(111, 200), (200, 111), (1, 130)])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, 70), (False, 9)]
)
def test_several_blocks(kernels, queries, keys, causal, window):
    op = partial(ek.attention, num_heads=1, causal=causal, window=window, dropout=0.1)
    kernels.compare(op, **padded(kernels, 1, queries, keys, 20))


@pytest.mark.parametrize("size", [5, 16])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 3), (False, 3)])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([7, 2, 5], [7, 2, 5]),
        ([4, 4], [4, 4]),
        ([1, 6], [9, 3]),
        ([2, 2], [5, 5]),
        ([3, 0], [2, 1]),
    ],
)
def test_offsets_on_the_host(kernels, queries, keys, causal, window, size):
    cuts = [ek.Offsets(lengths, kernels.device) for lengths in (queries, keys)]
    options = {"offsets": cuts[0], "key_offsets": cuts[1], "causal": causal, "window": window}
    inputs = packed(kernels, sum(queries), sum(keys), 2 * size, torch.bfloat16)
    kernels.compare(partial(ek.attention, num_heads=2, **options), **inputs)


@pytest.mark.parametrize("size", [8, 72, 45])
def test_blocks_of_either_variant_with_heads_on_the_device(kernels, size):
    def op(**qkv):
        qkv = [F.pad(x, (0, 80 - size), value=torch.nan) for x in qkv.values()]
        options = {"width": kernels.size(size, 80), "offsets": offsets(kernels, [131, 9])}
        return ek.attention(*qkv, kernels.size(1, 2), causal=True, dropout=0.1, **options)[:, :size]

    kernels.compare(op, **packed(kernels, 140, 140, size, torch.float16))


def test_one_long_sequence_among_short_ones(kernels, dtype):
    op = partial(ek.attention, num_heads=1, offsets=offsets(kernels, [2, 140, 0, 1]))
    kernels.compare(op, **packed(kernels, 143, 143, 8, dtype))


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(0, 20)),
    heads=st.integers(1, 3),
    size=st.integers(1, 40),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.none() | st.integers(1, 8),
            "scale": st.sampled_from([None, 0.1, -0.2]),
            "dropout": st.sampled_from([0, 0.3]),
        }
    ),
)
def test_any_shape_and_strides(kernels, shape, heads, size, layouts, dtype, options):
    inputs = padded(kernels, *shape, heads * size, dtype)
    inputs = {
        name: restride(x, layout) for (name, x), layout in zip(inputs.items(), layouts, strict=True)
    }
    mask = kernels.randn(shape[0], shape[2]) > -1
    kernels.compare(partial(ek.attention, num_heads=heads, key_mask=mask, **options), **inputs)


def test_masked_keys_may_be_nan_and_may_lead(backend, dtype):
    inputs = padded(backend, 3, 4, 110, 6, dtype)
    mask = torch.ones(3, 110, dtype=torch.bool, device=backend.device)
    mask[0, :100] = mask[1] = mask[2, 5] = False
    inputs["k"][~mask] = inputs["v"][~mask] = torch.nan
    got = backend.compare(partial(ek.attention, num_heads=2, key_mask=mask), **inputs)
    assert (got["output 0"][1] == 0).all()
    assert (got["k's gradient"][~mask] == 0).all()
    assert (got["v's gradient"][~mask] == 0).all()


def test_keys_behind_every_window_may_be_nan(backend):
    inputs = padded(backend, 1, 2, 20, 4)
    inputs["k"][:, :15] = inputs["v"][:, :15] = torch.nan
    backend.compare(partial(ek.attention, num_heads=1, causal=True, window=4), **inputs)


def test_nan_in_a_visible_key_is_not_hidden(backend):
    q, k, v = padded(backend, 1, 3, 4, 4).values()
    k[0, 1, 0] = torch.nan
    assert ek.attention(q, k, v, 1).isnan().all()


def test_all_scores_far_below_zero(backend, dtype):
    inputs = padded(backend, 1, 5, 9, 4, dtype)
    inputs["q"], inputs["k"] = inputs["q"].round(), inputs["k"].round()
    inputs["q"][..., 0], inputs["k"][..., 0] = 256, -256
    mask = torch.arange(9, device=backend.device)[None] > 1
    got = backend.compare(partial(ek.attention, num_heads=1, scale=1.0, key_mask=mask), **inputs)
    assert (got["v's gradient"][~mask] == 0).all()


def test_rows_after_the_last_sequence_are_zero(backend):
    inputs = packed(backend, 12, 12, 6)
    for x in inputs.values():
        x[9:] = torch.nan
    op = partial(ek.attention, num_heads=2, offsets=offsets(backend, [4, 0, 5]))
    for result in backend.compare(op, **inputs).values():
        assert (result[9:] == 0).all()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_zero_rows(backend, lengths):
    op = partial(ek.attention, num_heads=2, offsets=offsets(backend, lengths))
    assert backend.compare(op, **packed(backend, 0, 0, 6))["output 0"].shape == (0, 6)


def test_a_summed_output_and_shared_keys(kernels):
    def op(q, k, v):
        return ek.attention(q.expand(3, -1, -1), k.expand(3, -1, -1), v.expand(3, -1, -1), 2).sum()

    kernels.compare(op, **padded(kernels, 1, 4, 5, 6))


@pytest.mark.parametrize("spelling", ["head_size", "width"])
def test_sizes_and_scalars_on_the_device(kernels, dtype, spelling):
    for heads, size, keys in (2, 45, 9), (5, 3, 2), (1, 96, 12):
        width = heads * size
        sizes = {"head_size": kernels.size(size, 96), "width": kernels.size(width, 96)}

        def op(q, k, v, heads=heads, width=width, keys=keys, sizes=sizes):
            q = F.pad(q, (0, 96 - width), value=torch.nan)
            k, v = (F.pad(x, (0, 96 - width, 0, 12 - keys), value=torch.nan) for x in (k, v))
            out = ek.attention(
                q,
                k,
                v,
                kernels.size(heads, 6),
                key_length=kernels.size(keys, 12),
                causal=True,
                scale=kernels.tensor(0.25) if spelling == "width" else None,
                dropout=kernels.tensor(0.25),
                **{spelling: sizes[spelling]},
            )
            return out[..., :width]

        kernels.compare(op, **padded(kernels, 2, 2, keys, width, dtype))


def test_kept_heads_use_the_leading_channels(backend):
    q, k, v = padded(backend, 1, 3, 3, 12).values()
    expected = ek.attention(q[..., :8], k[..., :8], v[..., :8], 2)
    torch.testing.assert_close(ek.attention(q, k, v, 2, head_size=4), expected)
