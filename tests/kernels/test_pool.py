"""The memory that large CPU outputs share from step to step."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels import memory
from ehat_kernels.backends.cpu import native

from ..support.runs import assert_identical, train, weights_in

SIZE = 2**22


@pytest.fixture
def pool(monkeypatch):
    """A small one, which takes tensors of any size."""
    pool = native.Pool(SIZE)
    monkeypatch.setattr(memory, "_pool", lambda: pool)
    monkeypatch.setattr(memory, "MIN_POOLED_BYTES", 1)
    return pool


def is_pooled(x):
    return not x.untyped_storage().resizable()


def floats_in(pool, size):
    return pool.empty([size // 4], 0)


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
    assert floats_in(pool, SIZE) is not None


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
    for duplicate in torch.load(file), copy.deepcopy(out), out.share_memory_():
        assert_identical(duplicate, torch.full((8, 16), 8.0))


def test_a_tensor_outlives_its_pool_and_may_die_in_any_thread(pool):
    survivor = floats_in(native.Pool(SIZE), SIZE).fill_(3)
    assert (survivor == 3).all()

    def keeps_its_values(value):
        return bool((floats_in(pool, SIZE // 8).fill_(value) == value).all())

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(keeps_its_values, range(200)))
    assert floats_in(pool, SIZE) is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8])
def test_shape_and_dtype(pool, dtype):
    out = memory.empty((3, 1, 5), dtype, torch.device("cpu"))
    assert is_pooled(out) and (out.shape, out.stride(), out.dtype) == ((3, 1, 5), (5, 5, 1), dtype)
    assert out.untyped_storage().nbytes() == out.nbytes and out._base is None


def test_inference_mode(pool):
    with torch.inference_mode():
        assert is_pooled(out := output()) and (out == 4).all()


def test_the_profiler_sees_all_memory(pool):
    with torch.profiler.profile(profile_memory=True):
        assert not is_pooled(output())


def test_stale_contents_change_no_weight(tmp_path, request):
    train(tmp_path / "plain")
    floats_in(request.getfixturevalue("pool"), SIZE).view(torch.int32).fill_(-1)  # NaN in any dtype
    train(tmp_path / "pooled")
    assert is_pooled(output())
    assert_identical(weights_in(tmp_path / "pooled"), weights_in(tmp_path / "plain"))


def test_the_size_comes_from_the_environment(monkeypatch):
    for none_or_too_much in "0", str(2**42), "9" * 30:
        monkeypatch.setenv("EHAT_POOL_MIB", none_or_too_much)
        assert memory._pool.__wrapped__() is None
    monkeypatch.setenv("EHAT_POOL_MIB", "1")
    pool = memory._pool.__wrapped__()
    assert floats_in(pool, 2**20 + 4) is None and floats_in(pool, 2**20) is not None
    monkeypatch.setenv("EHAT_POOL_MIB", "2GB")
    with pytest.raises(ValueError, match="whole number, not '2GB'"):
        memory._pool.__wrapped__()
