"""An eager step never waits for the GPU.

Without one, the model is on the meta device, whose tensors cannot be read at all, and Triton's
launches are left out. With one, torch raises at any synchronising call.
"""

from contextlib import contextmanager

import pytest
import torch

import ehat
import ehat_kernels as ek
from ehat.data.collate import Collator
from ehat_kernels import backends
from ehat_kernels.backends.library import GpuAuto, LibraryKernels
from ehat_kernels.backends.library.abilities import Abilities

from ..support.backends import HAS_GPU, needs_triton
from ..support.generators import GENERATORS, sentences
from ..support.models import HEADS, examples_for, tiny_model, tiny_tokenizer

pytestmark = [needs_triton, pytest.mark.gpu] if HAS_GPU else [needs_triton]


@pytest.fixture(params=["library", "auto"])
def device(request, monkeypatch):
    if not HAS_GPU:
        kind = {"library": LibraryKernels, "auto": GpuAuto}[request.param]
        kernels = kind(backends.load("triton")[0], Abilities(True, True, True))
        monkeypatch.setattr(backends, "select", lambda *_: kernels)
        monkeypatch.setattr(backends.triton.launch.Kernel, "__call__", lambda *_, **__: None)
    with ek.use_backend(request.param):
        yield "cuda" if HAS_GPU else "meta"


@contextmanager
def no_waiting():
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("default")


def assert_never_waits(model, batch, subnet, device):
    model = model.train().to(device, torch.bfloat16)
    optimizer = ek.SlicedAdamW(model.parameters())

    def step():
        model(**batch, subnet=subnet).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # compiles, and tries the card
    with no_waiting():
        step()
    assert len(optimizer.state) > 10


@pytest.mark.parametrize("head", HEADS)
def test_a_step_of_12_layers(device, head):
    model = tiny_model(HEADS[head], num_hidden_layers=12)
    batch = Collator(model, tiny_tokenizer())(examples_for(head, 5), [[0]] * 5)
    assert_never_waits(model, batch, ehat.Subnet(20, [1, 2, 4] * 4, [8, 40] * 6), device)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_step_of_a_generating_model(device, name):
    model, pairs = GENERATORS[name](), zip(sentences([7, 2]), sentences([3, 6]), strict=True)
    examples = [
        {"input_ids": ids} | ({"labels": labels} if "norm" in name else {}) for ids, labels in pairs
    ]
    assert_never_waits(model, Collator(model)(examples, [[0]] * 2), None, device)


def test_the_same_probe_sees_the_one_read_of_a_batch_on_the_gpu(device):
    model = tiny_model().to(device)
    with pytest.raises(RuntimeError, match=r"meta tensor|synchroniz"), no_waiting():
        model(torch.ones(2, 3, dtype=torch.int64, device=device))
