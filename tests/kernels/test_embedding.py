from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, strategies as st

import ehat_kernels as ek

from ..support.backends import DTYPES, LAYOUTS, TRITON, is_zero_outside, poison_outside, restride


def test_repeated_ids_and_padding(backend, dtype):
    ids = backend.tensor([[3, 3, 1, 0], [9, 3, 1, 1]])
    weight = poison_outside(backend.randn(10, 600, dtype=dtype), 10, 540)
    got = backend.compare(
        partial(ek.sliced_embedding, ids, width=540, padding_idx=-9), weight=weight
    )
    assert torch.equal(got["output 0"], weight[ids, :540])
    grad = got["weight's gradient"]
    assert is_zero_outside(grad, 10, 540)
    assert grad.any(1).nonzero().flatten().tolist() == [0, 3, 9]


@given(
    ids=st.lists(st.integers(0, 6), max_size=12),
    width=st.integers(0, 40),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_shape_and_strides(kernels, ids, width, layout, dtype, id_dtype):
    ids = kernels.tensor(ids, id_dtype).repeat_interleave(2)[::2]
    weight = restride(poison_outside(kernels.randn(7, 40, dtype=dtype), 7, width), layout)
    kernels.compare(partial(ek.sliced_embedding, ids, width=width), weight=weight)


def test_a_tall_table_and_a_summed_output(kernels):
    ids = torch.randint(3000, (50,), device=kernels.device)
    kernels.compare(
        lambda weight: ek.sliced_embedding(ids, weight, 30).sum(), weight=kernels.randn(3000, 48)
    )


def test_ids_beyond_the_rows_are_never_looked_at(backend):
    ids, rows, width = backend.tensor([2, 0, 2, 10**9, -5]), backend.size(3, 5), backend.size(4, 8)

    def op(weight):
        return ek.sliced_embedding(ids, weight, width, rows=rows)[:3, :4]

    backend.compare(op, weight=poison_outside(backend.randn(3, 8), 3, 4))


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
def test_deterministic_mode_adds_without_atomics(backend, monkeypatch, dtype):
    monkeypatch.setattr("ehat_kernels.check.compare.host", mock.Mock())  # or it would hide the mode
    monkeypatch.setattr("ehat_kernels.backends.triton.embedding.embedding_backward_kernel", None)
    ids, rows, width = backend.tensor([2, 0, 2, 1, 99]), backend.size(4, 5), backend.size(4, 8)

    def op(weight):
        out = ek.sliced_embedding(ids, weight, width, rows=rows, padding_idx=1)
        out.register_hook(lambda grad: poison_outside(grad, 4, 4))
        return out[:4, :4]

    backend.compare(op, weight=backend.randn(3, 8, dtype=dtype))


@pytest.mark.parametrize("bad", [7, -1, 2**40])
@pytest.mark.parametrize("on_device", [False, True])
def test_an_id_out_of_range_is_reported(backend, bad, on_device):
    if backend[:2] == ("library:torch", "cuda"):
        pytest.skip("torch's own assertion would end the process")
    weight, rows = backend.randn(7, 4), backend.size(2, 2) if on_device else None
    with pytest.raises(IndexError, match=f"id {bad} is out of range: the table has 7 rows"):
        ek.sliced_embedding(backend.tensor([1, bad]), weight, rows=rows).tolist()
        ek.sliced_embedding(backend.tensor([1, 2]), weight)  # where a GPU reports it
    assert torch.equal(ek.sliced_embedding(backend.tensor([1]), weight), weight[1:2])
