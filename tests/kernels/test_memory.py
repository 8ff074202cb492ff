"""What the kernels allocate, and addresses past 32 bits."""

import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ehat_kernels as ek

from ..support.backends import Backend


class Allocations(TorchDispatchMode):
    """Records the element count of every storage that an operator creates."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            return {
                x.untyped_storage().data_ptr(): x for x in tree_leaves(tree) if torch.is_tensor(x)
            }

        out = function(*args, **(kwargs or {}))
        old = storages((args, kwargs)) | {
            x.data_ptr(): x for x in args if isinstance(x, torch.UntypedStorage)
        }
        self.counts += [x.numel() for address, x in storages(out).items() if address not in old]
        return out


def large_allocations(backend, autocast):
    """Those of a layer with 2 rows that hold at least half of a 96 x 96 slice."""
    weights = [backend.randn(128, 128).requires_grad_() for _ in range(7)]
    ids = backend.tensor([[1, 2]])
    with Allocations() as allocations:
        with torch.autocast(backend.device, autocast, enabled=autocast is not None):
            x = ek.sliced_embedding(ids, weights[0], 96)
            x = ek.sliced_multi_head_attention(x, weights[1:5], None, 2)
            x = ek.sliced_feed_forward(x, weights[5:], None, 96)
        torch.autograd.grad(x.sum(), weights)
    return [count for count in allocations.counts if count >= 96 * 48]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_only_weight_sized_tensors_are_gradients_and_whole_cast_copies(kernels, autocast):
    has_copies = autocast is not None and not kernels.name.startswith("cpu")
    expected = {128 * 128: 13 if has_copies else 7}
    if has_copies and kernels.name == "library" and not kernels.is_gpu:
        expected[96 * 96] = 6  # a CPU's bf16 product cannot go straight into an fp32 gradient
    if kernels.name == "library:torch":
        expected[128 * 96] = 1  # torch's own gradient of the embedding
    assert Counter(large_allocations(kernels, autocast)) == expected


def test_the_same_probe_sees_the_copies_of_plain_slicing():
    with ek.use_backend("torch"):
        assert large_allocations(Backend("torch", "cpu"), torch.bfloat16).count(96 * 96) >= 6


WORKSPACE_PROBE = """
import resource, torch, ehat_kernels as ek
torch.set_num_threads(2)
weight, x = torch.ones(6000, 6000), torch.ones(20, 5000, requires_grad=True)
with ek.use_backend("cpu"):
    ek.sliced_linear(x[:, :64], weight, None, 64).sum().backward()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ek.sliced_linear(x, weight, None, 5000).sum().backward()
    ek.attention(*[torch.ones(1, 5000, 8, requires_grad=True)] * 3, 1).sum().backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size in KiB")
def test_the_native_workspace_holds_neither_a_slice_nor_the_scores():
    """Either would be 5000 x 5000 floats. torch's allocator cannot see this memory."""
    output = subprocess.check_output([sys.executable, "-c", WORKSPACE_PROBE], text=True)
    assert int(output) * 1024 < 5000 * 5000 * 4 / 4


def spread(x):
    """`x` with its last row more than 2^31 elements from its first. The gap is never touched."""
    stride = 2**30 + 8
    try:
        storage = x.new_empty(2 * stride + x.size(-1))
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    return storage.as_strided(x.shape, (*[0] * (x.dim() - 2), stride, 1)).copy_(x)


@pytest.mark.parametrize("op", ["linear", "attention", "layer_norm", "embedding"])
def test_offsets_past_two_to_the_31(kernels, op):
    x = kernels.randn(3, 16, dtype=torch.float16)
    run = {
        "linear": lambda x: ek.sliced_linear(x, x),
        "attention": lambda x: ek.attention(x, x, x, 2, offsets=kernels.tensor([0, 2, 3])),
        "layer_norm": ek.sliced_layer_norm,
        "embedding": partial(ek.sliced_embedding, kernels.tensor([2, 0])),
    }[op]
    results = []
    for leaf in x, spread(x):
        out = run(leaf.requires_grad_())
        results.append((out, torch.autograd.grad(out, leaf, out.detach().cos())))
    torch.testing.assert_close(*results)
