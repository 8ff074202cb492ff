from functools import partial

import pytest
import torch

import ehat_kernels as ek


def attention_mask(x, rate):
    """Equal scores and one-hot values make attention's output its dropout mask."""
    rows, keys = x.shape
    out = ek.attention(
        x.new_zeros(1, rows, keys),
        x.new_zeros(1, keys, keys),
        torch.eye(keys)[None].to(x),
        1,
        dropout=rate,
    )
    return out[0] * keys


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("op", [ek.dropout, attention_mask])
def test_rate_and_independence(backend, op, rate):
    out = op(torch.ones(256, 64, device=backend.device), rate)
    dropped = (out == 0).float()
    torch.testing.assert_close(out, (1 - dropped) / (1 - rate))
    deviation = (rate * (1 - rate) / out.numel()) ** 0.5
    assert abs(dropped.mean() - rate) < 4 * deviation
    centred = (dropped - rate) / (rate * (1 - rate)) ** 0.5
    for dim in 0, 1:
        assert abs((centred * centred.roll(1, dim)).mean()) < 4 / out.numel() ** 0.5


def test_backward_uses_the_mask_of_its_own_forward(backend):
    x = torch.ones(8, 50, device=backend.device, requires_grad=True)
    first, second = ek.dropout(x, 0.5), ek.dropout(x, backend.tensor(0.5))
    for out in first, second:
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("on_device", [False, True])
def test_masks_follow_the_seed(backend, on_device):
    x, rate = backend.randn(4, 50), backend.tensor(0.5) if on_device else 0.5
    torch.manual_seed(5)
    first, second = ek.dropout(x, rate), ek.dropout(x, rate)
    torch.manual_seed(5)
    assert torch.equal(ek.dropout(x, rate), first)
    assert not torch.equal(first, second)


def test_ranks_with_the_same_seed_get_different_masks(backend, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    masks = set()
    for rank in range(3):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        torch.manual_seed(5)
        masks.add(tuple(ek.dropout(torch.ones(64, device=backend.device), 0.5).tolist()))
    assert len(masks) == 3


def test_heads_get_different_masks(backend):
    zeros = torch.zeros(1, 16, 32, device=backend.device)
    values = torch.eye(16, device=backend.device).repeat(1, 2)[None]
    first, second = ek.attention(zeros, zeros, values, 2, dropout=0.5).chunk(2, -1)
    assert 0.35 < ((first == 0) == (second == 0)).float().mean() < 0.65


def test_rates_of_zero_and_one(backend):
    x = backend.randn(3, 5)
    assert torch.equal(ek.dropout(x, 0.0), x)
    assert torch.equal(ek.dropout(x, backend.tensor(0.0)), x)
    assert (ek.dropout(x, 1.0) == 0).all()


def test_strided_input(kernels, dtype):
    kernels.compare(partial(ek.dropout, rate=0.3), x=kernels.randn(1100, 3, dtype=dtype).T)
