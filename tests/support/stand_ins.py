"""CPU kernels for the operators that torch has only on a GPU, under their real schemas.

Each refuses what the GPU's kernel would, so that the library's GPU paths run in the tests.
"""

from itertools import pairwise

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _product(a, b, out_dtype, out):
    assert a.dtype == b.dtype and a.element_size() == 2 and out.dtype == out_dtype == torch.float32
    assert out.shape == (len(a), b.size(1))
    return a.float() @ b.float()


def _mm(a, b, out_dtype, *, out):
    return out.copy_(_product(a, b, out_dtype, out))


def _addmm(addend, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert addend.dtype in (a.dtype, out_dtype)
    return out.copy_(beta * addend + alpha * _product(a, b, out_dtype, out))


def _attend(q, k, v, layout, rate, causal, state, scale, left, right):
    offsets, key_offsets, longest, longest_keys = layout
    assert offsets.dtype == key_offsets.dtype == torch.int32
    assert (offsets.diff().max(), key_offsets.diff().max()) == (longest, longest_keys)
    assert (offsets[-1], key_offsets[-1]) == (len(q), len(k))
    generator, outs = torch.Generator().manual_seed(int(state)), []
    for rows, keys in zip(pairwise(offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        qkv = [x[slice(*span)].transpose(0, 1) for x, span in ((q, rows), (k, keys), (v, keys))]
        qkv[1:] = (x.repeat_interleave(q.size(1) // k.size(1), 0) for x in qkv[1:])
        count, key_count = qkv[0].size(1), qkv[1].size(1)
        behind = torch.arange(count)[:, None] + key_count - count - torch.arange(key_count)
        ahead = 0 if causal else 2**30 if right is None else right
        visible = (behind <= (2**30 if left is None else left)) & (-behind <= ahead)
        weights = (qkv[0] @ qkv[1].mT * scale).where(visible, -1e30).softmax(2) * visible
        weights = weights * (torch.rand(weights.shape, generator=generator) >= rate) / (1 - rate)
        outs.append((weights @ qkv[2]).transpose(0, 1))
    return torch.cat(outs)


def _flash_forward(q, k, v, *rest, scale=None, window_size_left=None, window_size_right=None):
    *layout, rate, causal, _ = rest
    for x in q, k, v:
        assert x.dim() == 3 and x.element_size() == 2 and x.is_contiguous()
        assert x.size(2) % 8 == 0 and x.size(2) <= 256 and x.storage_offset() % 8 == 0
    state, window = torch.randint(2**31, ()), (window_size_left, window_size_right)
    out = _attend(q.float(), k.float(), v.float(), layout, rate, causal, state, scale, *window)
    return out.to(q.dtype), torch.empty(0), state, torch.empty(0), torch.empty(0)


def _flash_backward(
    grad, q, k, v, out, _, *rest, scale=None, window_size_left=None, window_size_right=None
):
    *layout, rate, causal, state, _ = rest
    settings = layout, rate, causal, state, scale, window_size_left, window_size_right
    leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch.enable_grad(),
    ):
        grads = torch.autograd.grad(_attend(*leaves, *settings), leaves, grad.float())
    return tuple(x.to(q.dtype) for x in grads)


def register_on_the_cpu():
    _LIBRARY.impl("mm.dtype_out", _mm, "CPU")
    _LIBRARY.impl("addmm.dtype_out", _addmm, "CPU")
    _LIBRARY.impl("_flash_attention_forward", _flash_forward, "CPU")
    _LIBRARY.impl("_flash_attention_backward", _flash_backward, "CPU")
