from functools import partial

import pytest
import torch
from torch import nn

import ehat_kernels as ek


def sliced_and_plain(family, sliced_kind, kind, *args, **kwargs):
    plain = kind(*args, **kwargs).to(family.device)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    sliced = sliced_kind(*args, **kwargs).to(family.device)
    sliced.load_state_dict(plain.state_dict())
    return sliced, plain


def assert_same(modules, call):
    results = []
    for module in modules:
        out = call(module)
        out.square().sum().backward()
        results.append((out, [p.grad for p in module.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_linear_and_layer_norm(family, bias):
    x = family.randn(2, 3, 8)
    assert_same(
        sliced_and_plain(family, ek.SlicedLinear, nn.Linear, 8, 5, bias=bias), lambda m: m(x)
    )
    assert_same(
        sliced_and_plain(family, ek.SlicedLayerNorm, nn.LayerNorm, 8, 0.1, bias=bias),
        lambda m: m(x),
    )


def test_embedding(family):
    ids = family.tensor([[1, 2, 2]])
    assert_same(
        sliced_and_plain(family, ek.SlicedEmbedding, nn.Embedding, 4, 6, padding_idx=1),
        lambda m: m(ids),
    )


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("sources", ["self", "memory", "separate", "other widths"])
def test_multihead_attention(family, batch_first, sources):
    widths = {"kdim": 5, "vdim": 7} if sources == "other widths" else {}
    modules = sliced_and_plain(
        family,
        ek.SlicedMultiheadAttention,
        nn.MultiheadAttention,
        12,
        3,
        batch_first=batch_first,
        **widths,
    )
    query = family.randn(4, 4, 12)
    key = query if sources == "self" else family.randn(4, 4, widths.get("kdim", 12))
    value = key if sources in ("self", "memory") else family.randn(4, 4, widths.get("vdim", 12))
    padding = torch.ones(4, 4, dtype=torch.bool, device=family.device).triu(2)
    assert_same(modules, lambda m: m(query, key, value, padding, need_weights=False)[0])


def test_unbatched_causal_attention_without_bias(family):
    modules = sliced_and_plain(
        family, ek.SlicedMultiheadAttention, nn.MultiheadAttention, 8, 2, bias=False
    )
    x, mask = family.randn(5, 8), nn.Transformer.generate_square_subsequent_mask(5, family.device)
    assert_same(
        modules, lambda m: m(x, x, x, attn_mask=mask, is_causal=True, need_weights=False)[0]
    )


@pytest.mark.parametrize("kind", ["boolean", "added", "for each head"])
def test_attn_mask_is_torchs(family, kind):
    modules = sliced_and_plain(family, ek.SlicedMultiheadAttention, nn.MultiheadAttention, 12, 3)
    query, key = family.randn(4, 2, 12), family.randn(5, 2, 12)
    mask = family.randn(6, 4, 5) if kind == "for each head" else family.randn(4, 5)
    mask = (mask > 0).triu(1) if kind == "boolean" else mask
    assert_same(modules, lambda m: m(query, key, key, attn_mask=mask, need_weights=False)[0])


def test_narrow_attention_equals_a_small_torch_module(family):
    sliced, _ = sliced_and_plain(
        family, ek.SlicedMultiheadAttention, nn.MultiheadAttention, 12, 3, dropout=0.5
    )
    small = nn.MultiheadAttention(8, 4).to(family.device)
    small.load_state_dict(
        {
            "in_proj_weight": sliced.in_proj_weight.view(3, 12, 12)[:, :8, :8].flatten(0, 1),
            "in_proj_bias": sliced.in_proj_bias.view(3, 12)[:, :8].flatten(),
            "out_proj.weight": sliced.out_proj.weight[:8, :8],
            "out_proj.bias": sliced.out_proj.bias[:8],
        }
    )
    x = family.randn(5, 2, 8)
    torch.testing.assert_close(sliced.eval()(x, num_heads=4)[0], small(x, x, x)[0])
    assert not torch.allclose(sliced.train()(x, num_heads=4)[0], small(x, x, x)[0])


@pytest.mark.parametrize("optimizer_kind", [torch.optim.SGD, torch.optim.Adam, ek.SlicedAdamW])
def test_a_plain_loop_learns_at_two_widths(optimizer_kind):
    embed, attend = ek.SlicedEmbedding(5, 16), ek.SlicedMultiheadAttention(16, 2, batch_first=True)
    norm, head = ek.SlicedLayerNorm(16), ek.SlicedLinear(16, 5)
    parameters = list(nn.ModuleList([embed, attend, norm, head]).parameters())
    optimizer, ids, losses = optimizer_kind(parameters, lr=0.1), torch.randint(5, (4, 6)), []
    for width in [16, 8] * 40:
        x = embed(ids, width)
        loss = nn.functional.cross_entropy(head(norm(attend(x)[0], residual=x)).mT, ids)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert max(losses[-2:]) < 0.3 * min(losses[:2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ek.SlicedEmbedding(3, 4, sparse=True), "sparse"),
        (lambda: ek.SlicedLayerNorm((3, 4)), r"1 dimension, not \(3, 4\)"),
        (lambda: ek.SlicedMultiheadAttention(4, 2, add_bias_kv=True), "add_bias_kv"),
        (lambda: ek.SlicedMultiheadAttention(4, 2)(torch.ones(2, 4), need_weights=True), "weights"),
        (
            lambda: ek.SlicedMultiheadAttention(4, 2)(
                torch.ones(2, 4), attn_mask=torch.ones(3, 2, 2)
            ),
            "attn_mask",
        ),
    ],
)
def test_unsupported_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("grad", [True, False])
def test_attention_inside_torchs_encoder(grad):
    plain = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    layer = nn.TransformerEncoderLayer(8, 4, 16, batch_first=True).eval()
    layer.self_attn = ek.SlicedMultiheadAttention(8, 4, batch_first=True)
    layer.self_attn.forward = partial(layer.self_attn.forward, num_heads=2)
    layer.load_state_dict(plain.state_dict())
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.set_grad_enabled(grad):
        got, expected = (module(x, src_key_padding_mask=padding) for module in (layer, plain))
    torch.testing.assert_close(got[~padding], expected[~padding])
    with pytest.raises(RuntimeError, match="only 0 and -inf"):
        layer.self_attn(x, key_padding_mask=padding * 0.5)


def test_an_fp32_norm_among_16_bit_layers(family):
    sliced, plain = sliced_and_plain(family, ek.SlicedLayerNorm, nn.LayerNorm, 8)
    x = family.randn(3, 8, dtype=torch.bfloat16)
    torch.testing.assert_close(sliced(x), plain(x.float()).bfloat16())


@pytest.mark.filterwarnings("ignore")
def test_compiling_is_right_and_tracing_is_refused():
    layer, x = ek.SlicedLinear(8, 4), torch.randn(2, 6)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), layer(x))
    with pytest.raises(RuntimeError, match="cannot record"), torch.no_grad():
        torch.jit.trace(layer, x)
