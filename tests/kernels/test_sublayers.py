import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ehat_kernels as ek

from ..support.backends import DTYPES, poison_outside

SUPER = 32


def parameters(backend, blocks, width, dtype=torch.float32):
    """Super weights and biases for the given active blocks, and a norm. NaN fills the rest."""
    tensors = {}
    for i, (n, k) in enumerate(blocks):
        tensors[f"w{i}"] = poison_outside(
            backend.randn(SUPER, SUPER, dtype=dtype, scale=k**-0.5), n, k
        )
        tensors[f"b{i}"] = poison_outside(backend.randn(SUPER, dtype=dtype, scale=0.3), n)
    for name in "gain", "shift":
        tensors[name] = poison_outside(backend.randn(SUPER, dtype=dtype), width)
    return tensors


def attention_parameters(backend, width, inner, memory_width=None, dtype=torch.float32):
    keys = inner, memory_width or width
    return parameters(backend, [(inner, width), keys, keys, (width, inner)], width, dtype)


def split(p, count):
    return [p[f"w{i}"] for i in range(count)], [p[f"b{i}"] for i in range(count)]


def add_norm(p, rate=0.1):
    return ek.AddNorm(p["gain"], p["shift"], 1e-5, rate)


def test_attention_equals_its_parts(backend):
    p, x = attention_parameters(backend, 20, 12), backend.randn(2, 5, 20)
    weights, biases = split(p, 4)
    mixed = ek.attention(*ek.sliced_qkv(x, weights[:3], biases[:3], 12), 3, causal=True, scale=1.0)
    branch = ek.sliced_linear(mixed, weights[3], biases[3], 20)
    got = ek.sliced_multi_head_attention(
        x, weights, biases, 3, head_size=4, causal=True, scale=1.0, add_norm=add_norm(p, 0)
    )
    torch.testing.assert_close(got, ek.sliced_layer_norm(branch + x, p["gain"], p["shift"]))


@pytest.mark.parametrize("normed", [False, True])
def test_self_attention(kernels, dtype, normed):
    mask = kernels.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])

    def op(x, **p):
        norm = add_norm(p) if normed else None
        return ek.sliced_multi_head_attention(
            x, *split(p, 4), 3, key_mask=mask, dropout=0.1, add_norm=norm
        )

    x = kernels.randn(2, 5, 21, dtype=dtype)
    kernels.compare(op, x=x, **attention_parameters(kernels, 21, 21, dtype=dtype))


@pytest.mark.parametrize("autocast", [None, *DTYPES[1:]])
def test_packed_cross_attention_with_kept_heads(kernels, autocast):
    cuts = {"offsets": kernels.tensor([0, 2, 5]), "key_offsets": kernels.tensor([0, 6, 9])}

    def op(x, memory, **p):
        return ek.sliced_multi_head_attention(
            x, *split(p, 4), 2, memory=memory, head_size=8, add_norm=add_norm(p), **cuts
        )

    inputs = {"x": kernels.randn(5, 20), "memory": kernels.randn(9, 28)}
    kernels.compare(op, autocast, **inputs, **attention_parameters(kernels, 20, 16, 28))


def test_rows_after_the_last_sequence_stay_out_of_the_weight_gradients(backend):
    p, x = attention_parameters(backend, 12, 12), poison_outside(backend.randn(10, 12), 7)

    def op(x, **p):
        offsets = backend.tensor([0, 3, 7])
        return ek.sliced_multi_head_attention(
            x, *split(p, 4), 2, offsets=offsets, add_norm=add_norm(p)
        )

    got = backend.compare(op, x=x, **p)
    assert (got["output 0"][7:] == 0).all()
    assert (got["x's gradient"][7:] == 0).all()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_feed_forward(kernels, dtype, normed, activation):
    def op(x, **p):
        norm = add_norm(p) if normed else None
        return ek.sliced_feed_forward(x, *split(p, 2), 27, activation=activation, add_norm=norm)

    p = parameters(kernels, [(27, 18), (18, 27)], 18, dtype)
    kernels.compare(op, x=kernels.randn(2, 4, 18, dtype=dtype), **p)


def test_feed_forward_equals_slicing_by_hand(backend):
    p, x = parameters(backend, [(27, 18), (18, 27)], 18), backend.randn(4, 18)
    inner = F.gelu(F.linear(x, p["w0"][:27, :18], p["b0"][:27]))
    expected = F.linear(inner, p["w1"][:18, :27], p["b1"][:18])
    torch.testing.assert_close(ek.sliced_feed_forward(x, *split(p, 2), 27), expected)


def test_a_whole_layer_on_device_sizes(kernels):
    for rows, width, heads in (12, 32, 4), (5, 12, 2), (11, 28, 7):

        def op(x, rows=rows, width=width, heads=heads, **p):
            x = F.pad(x, (0, SUPER - width, 0, 12 - rows), value=torch.nan)
            sizes = {"rows": kernels.size(rows, 12), "width": kernels.size(width, SUPER, 4)}
            sizes["add_norm"] = add_norm(p, kernels.tensor(0.1))
            weights, biases = split(p, 4)
            offsets = kernels.tensor([0, 2, rows])
            x = ek.sliced_multi_head_attention(
                x, weights, biases, kernels.size(heads, 8), offsets=offsets, **sizes
            )
            x = ek.sliced_feed_forward(x, weights[:2], biases[:2], sizes["width"], **sizes)
            return x[:rows, :width]

        kernels.compare(
            op, x=kernels.randn(rows, width), **attention_parameters(kernels, width, width)
        )


def test_each_sublayer_is_one_autograd_node(kernels):
    p = {name: x.requires_grad_() for name, x in attention_parameters(kernels, 8, 8).items()}
    x, offsets = kernels.randn(3, 8).requires_grad_(), kernels.tensor([0, 3])
    outs = (
        ek.sliced_multi_head_attention(
            x, *split(p, 4), 2, offsets=offsets, rows=3, add_norm=add_norm(p)
        ),
        ek.sliced_feed_forward(x, *split(p, 2), 8, add_norm=add_norm(p)),
    )
    for out in outs:
        assert {type(node).__name__ for node, _ in out.grad_fn.next_functions} == {"AccumulateGrad"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_masks(family, reentrant):
    p = attention_parameters(family, 8, 8)
    x, weight = family.randn(1, 4, 8).requires_grad_(), p["w0"].requires_grad_()

    def layer(x):
        return ek.sliced_multi_head_attention(x, *split(p, 4), 2, dropout=0.3, add_norm=add_norm(p))

    grads = []
    for run in layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant):
        torch.manual_seed(3)
        x.grad = weight.grad = None
        run(x).square().sum().backward()
        grads.append((x.grad, weight.grad))
    torch.testing.assert_close(*grads)
