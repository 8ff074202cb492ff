"""RMSNorm, rotary positions, grouped attention, the gated FFN and the loss with a teacher."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import ehat_kernels as ek
from ehat_kernels.ops import cross_entropy

from ..support.backends import is_zero_outside, poison_outside, restride


def cos_sin_for(backend, *shape):
    angles = backend.randn(*shape, scale=3)
    return torch.cat([angles.cos(), angles.sin()], -1)


def spare(x, rows, cols):
    return F.pad(x, (0, cols, 0, rows), value=torch.nan)


def test_a_narrow_rms_norm_is_the_wide_one_on_zeros(backend):
    x, weight = backend.randn(2, 3, 10) + 2, backend.randn(16)
    plain = F.rms_norm(x, [10], weight[:10], 0.1)
    torch.testing.assert_close(ek.sliced_rms_norm(x, weight, 0.1), plain)
    wide = F.rms_norm(F.pad(x, (0, 6)), [16], weight, 0)[..., :10]
    torch.testing.assert_close(ek.sliced_rms_norm(x, weight, 0, full_width=16), wide)


@pytest.mark.parametrize("width", [3, 68])
def test_rms_norm_reads_only_its_block(kernels, dtype, width):
    def op(x, weight):
        sizes = {"width": kernels.size(width, 70), "rows": kernels.size(5, 7)}
        out = ek.sliced_rms_norm(spare(x, 2, 70 - width), weight, full_width=70, **sizes)
        return out[:5, :width]

    weight = poison_outside(kernels.randn(70, dtype=dtype), width)
    got = kernels.compare(op, x=kernels.randn(5, width, dtype=dtype), weight=weight)
    assert is_zero_outside(got["weight's gradient"], width)


def test_rotary_is_that_of_transformers(backend):
    x, cos_sin = backend.randn(2, 5, 18), cos_sin_for(backend, 2, 5, 3)
    heads, (cos, sin) = x.unflatten(2, (3, 6)), (t.repeat(1, 1, 2) for t in cos_sin.chunk(2, 2))
    expected = apply_rotary_pos_emb(heads, heads, cos, sin, unsqueeze_dim=2)[0].flatten(2)
    torch.testing.assert_close(ek.rotary(x, cos_sin), expected)


@pytest.mark.parametrize(("half", "heads"), [(1, 3), (9, 2), (64, 9)])
def test_rotary_reads_only_its_block(kernels, dtype, half, heads):
    width, cos_sin = 2 * half * heads, spare(cos_sin_for(kernels, 4, half), 2, 0)

    def op(x):
        sizes = {"width": kernels.size(width, width + 2 * half), "rows": kernels.size(4, 6)}
        return ek.rotary(restride(spare(x, 2, 2 * half), "transposed"), cos_sin, **sizes)[
            :4, :width
        ]

    kernels.compare(op, x=kernels.randn(4, width, dtype=dtype))


def test_grouped_attention_is_torchs(backend):
    q, k, v = backend.randn(2, 5, 24), backend.randn(2, 5, 8), backend.randn(2, 5, 8)
    heads = (x.unflatten(2, (-1, 4)).transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    got = ek.attention(q, k, v, 6, num_key_heads=2, causal=True)
    torch.testing.assert_close(got, expected.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("size", "options"), [(72, {"dropout": 0.2}), (5, {"window": 30})])
def test_grouped_attention_over_several_tiles(kernels, dtype, size, options):
    offsets = ek.Offsets([100, 0, 3], kernels.device)
    op = partial(
        ek.attention, num_heads=2, num_key_heads=1, offsets=offsets, causal=True, **options
    )
    keys = {name: kernels.randn(103, size, dtype=dtype) for name in "kv"}
    kernels.compare(op, q=kernels.randn(103, 2 * size, dtype=dtype), **keys)


@pytest.mark.parametrize("queries", [1, 4])
def test_grouped_attention_reads_only_active_heads(kernels, queries):
    def op(q, k, v):
        sizes = {"width": kernels.size(32, 72), "key_length": kernels.size(5, 8)}
        sizes |= {"num_key_heads": kernels.size(2, 3), "causal": True, "window": 4}
        qkv = spare(q, 0, 40), spare(k, 3, 8), spare(v, 3, 8)
        return ek.attention(*qkv, kernels.size(4, 9), **sizes)[..., :32]

    keys = {name: kernels.randn(2, 5, 16) for name in "kv"}
    kernels.compare(op, q=kernels.randn(2, queries, 32), **keys)


def test_the_gated_ffn_means_what_it_says(backend):
    x, weights = backend.randn(2, 3, 6), [backend.randn(9, 9) for _ in range(3)]
    gate, up = (x @ weight[:7, :6].T for weight in weights[:2])
    expected = (F.silu(gate) * up) @ weights[2][:6, :7].T
    torch.testing.assert_close(ek.sliced_gated_feed_forward(x, weights, None, 7), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_gated_ffn_reads_only_its_block(kernels, activation, autocast):
    def op(x, gate, up, down, bias, gain):
        sizes = {"width": kernels.size(10, 12), "rows": kernels.size(5, 6)}
        arguments = [gate, up, down], [bias, bias, bias], kernels.size(17, 20)
        sizes |= {"pre_norm": ek.PreNorm(gain, full_width=20)} if activation == "silu" else {}
        out = ek.sliced_gated_feed_forward(
            spare(x, 1, 2), *arguments, activation=activation, **sizes
        )
        return out[:5, :10]

    blocks = {"gate": (17, 10), "up": (17, 10), "down": (10, 17)}
    gain = poison_outside(kernels.randn(20), 10)
    weights = {key: poison_outside(kernels.randn(20, 20), *block) for key, block in blocks.items()}
    got = kernels.compare(
        op, autocast, x=kernels.randn(5, 10), bias=kernels.randn(20), gain=gain, **weights
    )
    assert all(is_zero_outside(got[f"{key}'s gradient"], *block) for key, block in blocks.items())


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("norm", ["rms", "layer", None])
def test_the_attention_sublayer_reads_only_its_block(kernels, autocast, norm):
    cos_sin, offsets = (
        spare(cos_sin_for(kernels, 7, 2), 1, 0),
        kernels.tensor([0, 5, 7], torch.int32),
    )

    def op(x, query, key, value, out, bias, gain):
        options = {"turns": cos_sin, "offsets": offsets, "causal": True, "dropout": 0.1}
        options |= {"pre_norm": norm and ek.PreNorm(gain, 0.01, norm == "rms", 12)}
        options |= {"width": kernels.size(10, 12), "rows": kernels.size(7, 8)}
        arguments = [query, key, value, out], [bias] * 4, kernels.size(4, 6), kernels.size(2, 3)
        return ek.sliced_rotary_attention(spare(x, 1, 2), *arguments, **options)[:7, :10]

    blocks = {"query": (16, 10), "key": (8, 10), "value": (8, 10), "out": (10, 16)}
    inputs = {k: poison_outside(kernels.randn(24, 24, scale=0.3), *n) for k, n in blocks.items()}
    inputs |= {"bias": kernels.randn(24), "gain": poison_outside(kernels.randn(12), 10)}
    got = kernels.compare(op, autocast, x=kernels.randn(7, 10), **inputs)
    assert all(is_zero_outside(got[f"{key}'s gradient"], *block) for key, block in blocks.items())


def test_a_teachers_share_of_the_loss_is_the_divergence(backend):
    x, teacher_x, weight = backend.randn(4, 5), backend.randn(4, 8), backend.randn(11, 8)
    labels = backend.tensor([3, -100, 0, 10])
    logits, teacher_logits = (x @ weight[:, :5].T)[[0, 2, 3]], (teacher_x @ weight.T)[[0, 2, 3]]
    divergence = F.kl_div(
        (logits / 2).log_softmax(1), (teacher_logits / 2).softmax(1), reduction="batchmean"
    )
    expected = 0.25 * F.cross_entropy(logits, labels[[0, 2, 3]]) + 0.75 * 4 * divergence
    teacher = ek.Teacher(teacher_x, weight, share=0.75, temperature=2)
    got = ek.sliced_cross_entropy(x, weight, None, labels, teacher=teacher)
    torch.testing.assert_close(got, expected)
    narrow = ek.sliced_cross_entropy(x.half(), weight.half(), None, labels, teacher=teacher)
    torch.testing.assert_close(narrow, expected, rtol=0.01, atol=0)


def test_distilling_in_chunks_with_sizes_on_the_device(kernels, dtype, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 16 * 70)
    monkeypatch.setattr(cross_entropy, "GPU_CHUNK_ROWS", 1)
    labels = torch.randint(70, (40,), device=kernels.device).index_fill(
        0, kernels.tensor([7]), -100
    )
    teacher_inputs = (
        spare(kernels.randn(35, 9, dtype=dtype), 5, 3),
        kernels.randn(70, 12, dtype=dtype),
    )

    def op(x, weight):
        teacher = ek.Teacher(
            *(t.to(x) for t in teacher_inputs), None, kernels.size(9, 12), 0.6, 1.5
        )
        rows = kernels.size(35, 40)
        return ek.sliced_cross_entropy(
            spare(x, 5, 0), weight, None, labels, rows=rows, teacher=teacher
        )

    kernels.compare(
        op, x=kernels.randn(35, 6, dtype=dtype), weight=kernels.randn(70, 8, dtype=dtype)
    )


def test_sizes_that_do_not_agree_are_refused():
    x = torch.zeros(1, 2, 12)
    with pytest.raises(ValueError, match="4 key heads do not divide the 6"):
        ek.attention(x, x, x, 6, num_key_heads=4)
    with pytest.raises(ValueError, match="keys' width is 6"):
        ek.attention(x, x[..., :4], x[..., :4], 6, num_key_heads=3)
    with pytest.raises(ValueError, match="size 8 do not fill the width 12"):
        ek.rotary(x, torch.zeros(1, 2, 8))
    with pytest.raises(ValueError, match="do not match"):
        ek.sliced_cross_entropy(x[0], x[0], None, torch.tensor([0, 1]), teacher=ek.Teacher(x, x[0]))
