"""The memory that large CPU outputs share from step to step."""

import copy
import io
import random
from itertools import pairwise

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels import memory
from ehat_kernels.pool import Pool

from ..support.runs import assert_identical, train, weights_in

SIZE = 2**22


@pytest.fixture
def pool(monkeypatch):
    """A small one, which takes tensors of any size."""
    pool = Pool(SIZE)
    monkeypatch.setattr(memory, "_pool", lambda: pool)
    monkeypatch.setattr(memory, "MIN_POOLED_BYTES", 1)
    return pool


def is_pooled(x):
    return not x.untyped_storage().resizable()


def output():
    return ek.sliced_linear(torch.ones(8, 4), torch.ones(16, 4, requires_grad=True))


def test_live_tensors_never_overlap_and_all_memory_returns(pool):
    rng, live, kinds = random.Random(0), [], set()
    for _ in range(2000):
        live.append(memory.empty((rng.randint(1, SIZE // 40),), torch.float32, torch.device("cpu")))
        kinds.add(is_pooled(live[-1]))
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        assert live[-1].data_ptr() % 64 == 0
        live = [x for x in live if rng.random() < 0.95]
    assert kinds == {True, False}  # it has been full
    live.clear()
    assert pool.take(SIZE) is not None


@pytest.mark.parametrize(
    "keep",
    [lambda x: x[1:], lambda x: x.untyped_storage(), lambda x: x.detach().numpy(), torch.sin],
)
def test_a_block_is_reused_only_after_its_last_user(pool, keep):
    first = output()
    address, kept = first.data_ptr(), keep(first)
    del first
    assert output().data_ptr() != address
    del kept
    assert output().data_ptr() == address


def test_a_pooled_tensor_is_an_ordinary_one(pool):
    out, file = output().mul_(2), io.BytesIO()
    assert is_pooled(out)
    out.sum().backward()
    torch.save(out := out.detach(), file)
    assert file.tell() < 4096
    file.seek(0)
    for twin in torch.load(file), copy.deepcopy(out), out.share_memory_():
        assert_identical(twin, torch.full((8, 16), 8.0))


def test_inference_mode(pool):
    with torch.inference_mode():
        assert is_pooled(out := output()) and (out == 4).all()


def test_the_profiler_sees_all_memory(pool):
    with torch.profiler.profile(profile_memory=True):
        assert not is_pooled(output())


def test_stale_contents_change_no_weight(tmp_path, request):
    train(tmp_path / "plain")
    with request.getfixturevalue("pool").take(SIZE) as everything:
        everything[:] = b"\xff" * SIZE  # NaN
    del everything
    train(tmp_path / "pooled")
    assert is_pooled(output())
    assert_identical(weights_in(tmp_path / "pooled"), weights_in(tmp_path / "plain"))


def test_the_size_comes_from_the_environment(monkeypatch):
    for none_or_too_much in "0", str(2**42):
        monkeypatch.setenv("EHAT_POOL_MIB", none_or_too_much)
        assert memory._pool.__wrapped__() is None
    monkeypatch.setenv("EHAT_POOL_MIB", "1")
    pool = memory._pool.__wrapped__()
    assert pool.take(2**20 + 1) is None and pool.take(2**20) is not None
    monkeypatch.setenv("EHAT_POOL_MIB", "2GB")
    with pytest.raises(ValueError, match="whole number, not '2GB'"):
        memory._pool.__wrapped__()
