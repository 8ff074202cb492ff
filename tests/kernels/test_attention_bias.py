"""Additive biases on attention's scores: dense ones, and those by distance."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ehat_kernels as ek

from ..support.backends import poison_outside, restride
from .test_attention import packed, padded


def test_both_biases_mean_what_they_say(backend):
    inputs, table = padded(backend, 2, 4, 7, 6), backend.randn(2, 5)
    ahead = torch.arange(7) - (torch.arange(4) + 3)[:, None]
    dense = table[:, ahead.clamp(-2, 2) + 2]
    q, k, v = (x.unflatten(2, (2, 3)).transpose(1, 2) for x in inputs.values())
    expected = ((q @ k.mT / 3**0.5 + dense).softmax(3) @ v).transpose(1, 2).flatten(2)
    for options in {"bias": dense}, {"relative_bias": table}:
        torch.testing.assert_close(ek.attention(**inputs, num_heads=2, **options), expected)


@pytest.mark.parametrize("shape", [(2, 3, 5, 9), (5, 9), (3, 1, 9), (2, 1, 5, 1), (1, 4, 5, 9)])
def test_a_dense_bias_broadcasts(kernels, shape):
    op = partial(ek.attention, num_heads=3, key_mask=kernels.randn(2, 9) > -1)
    bias = restride(kernels.randn(*shape), "transposed")
    kernels.compare(op, **padded(kernels, 2, 5, 9, 21), bias=bias)


@pytest.mark.parametrize("name", ["bias", "relative_bias"])
def test_several_tiles_and_wide_heads_with_dropout(kernels, dtype, name):
    bias = kernels.randn(*((100, 110) if name == "bias" else (1, 41)), dtype=dtype)
    op = partial(ek.attention, num_heads=1, dropout=0.2)
    kernels.compare(op, **padded(kernels, 1, 100, 110, 72, dtype), **{name: bias})


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(kernels, causal):
    cuts = [ek.Offsets(lengths, kernels.device) for lengths in ([9, 0, 2], [9, 3, 14])]
    op = partial(ek.attention, num_heads=2, offsets=cuts[0], key_offsets=cuts[1], causal=causal)
    kernels.compare(op, **packed(kernels, 11, 26, 10), relative_bias=kernels.randn(2, 9))


def test_minus_infinity_hides_a_key_or_all(backend):
    bias = backend.randn(2, 4, 4)
    bias[0, :, 1] = bias[1, 2] = -torch.inf
    op = partial(ek.attention, num_heads=2, dropout=0.1)
    got = backend.compare(op, **padded(backend, 1, 4, 4, 6), bias=bias)
    assert not got["output 0"][0, 2, 3:].any() and not got["bias's gradient"][0, :, 1].any()


def test_a_decoding_step_reads_only_active_heads_and_keys(kernels):
    sizes = {"width": kernels.size(6, 12), "key_length": kernels.size(5, 8)}

    def step(q, k, v, table):
        q, k, v = (F.pad(x, (0, 6, 0, 3 * (x is not q)), value=torch.nan) for x in (q, k, v))
        return ek.attention(q, k, v, kernels.size(2, 4), relative_bias=table, **sizes)[..., :6]

    table = poison_outside(kernels.randn(4, 15), 2, 8)
    got = kernels.compare(step, **padded(kernels, 2, 1, 5, 6), table=table)
    assert not got["table's gradient"][2:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(3, 4)}, r"\[3, 4\], which does not broadcast to \[1, 3, 4, 4\]"),
        ({"bias": torch.ones(2, 4, 4)}, "num_heads is 3, but bias allows"),
        ({"bias": torch.ones(4, 4, dtype=torch.bool)}, "floating point"),
        ({"relative_bias": torch.ones(3, 4)}, "odd number"),
        ({"bias": torch.ones(4, 4), "relative_bias": torch.ones(3, 5)}, "not both"),
    ],
)
def test_wrong_biases_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ek.attention(*[torch.ones(1, 4, 6)] * 3, 3, **options)


def test_a_packed_batch_has_no_dense_bias():
    with pytest.raises(ValueError, match="packed batch takes a relative_bias"):
        ek.attention(*[torch.ones(4, 6)] * 3, 3, offsets=torch.tensor([0, 4]), bias=torch.eye(4))
