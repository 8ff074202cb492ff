from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import ehat_kernels as ek

from ..support.backends import DTYPES, LAYOUTS, is_zero_outside, poison_outside, restride


def norm(backend, rows, width, dtype=torch.float32, super_width=None):
    inputs = {name: backend.randn(rows, width, dtype=dtype) for name in ("x", "residual")}
    for name in "weight", "bias":
        inputs[name] = poison_outside(backend.randn(super_width or width + 5, dtype=dtype), width)
    return inputs


def test_equals_slicing_by_hand(backend):
    x, residual, weight, bias = norm(backend, 4, 10).values()
    expected = F.layer_norm(x + residual, (10,), weight[:10], bias[:10], 0.1)
    torch.testing.assert_close(
        ek.sliced_layer_norm(x, weight, bias, 0.1, residual=residual), expected
    )


@pytest.mark.parametrize("width", [1, 59, 540])
def test_fused_with_dropout_and_residual(kernels, dtype, width):
    got = kernels.compare(
        partial(ek.sliced_layer_norm, dropout=0.3), **norm(kernels, 9, width, dtype)
    )
    assert is_zero_outside(got["weight's gradient"], width)
    assert is_zero_outside(got["bias's gradient"], width)


def test_many_rows(kernels):
    kernels.compare(ek.sliced_layer_norm, **norm(kernels, 300, 130))


@pytest.mark.parametrize("width", [3, 17])
def test_a_large_mean(kernels, width):
    x, _, weight, bias = norm(kernels, 8, width).values()
    got = kernels.compare(ek.sliced_layer_norm, x=x + 1e4, weight=weight, bias=bias)
    if kernels.name == "library:torch":  # torch's own norm, which does not centre twice
        return
    exact = F.layer_norm(
        (x + 1e4).double(), (width,), weight[:width].double(), bias[:width].double()
    )
    torch.testing.assert_close(got["output 0"], exact.float())


@given(
    rows=st.integers(0, 9),
    width=st.integers(4, 70),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    absent=st.sets(st.sampled_from(["residual", "weight", "bias"])),
    dtype=st.sampled_from(DTYPES),
    dropout=st.sampled_from([0, 0.1]),
)
def test_any_shape_and_strides(kernels, rows, width, layouts, absent, dtype, dropout):
    pairs = zip(norm(kernels, rows, width, dtype).items(), layouts, strict=True)
    inputs = {name: restride(x, layout) for (name, x), layout in pairs if name not in absent}
    kernels.compare(partial(ek.sliced_layer_norm, dropout=dropout), **inputs)


def test_three_dimensions_and_a_summed_output(kernels):
    def op(x, residual, weight, bias):
        x, residual = x.view(2, 3, 8), residual[0].expand(2, 3, 8)
        return ek.sliced_layer_norm(x, weight, bias, residual=residual).sum()

    kernels.compare(op, **norm(kernels, 6, 8))


@pytest.mark.parametrize("autocast", DTYPES[1:])
def test_a_16_bit_branch_joins_an_fp32_residual(kernels, autocast):
    inputs = norm(kernels, 5, 24)
    inputs["x"] = inputs["x"].to(autocast)
    assert (
        kernels.compare(ek.sliced_layer_norm, autocast, **inputs)["output 0"].dtype == torch.float32
    )


def test_large_small_large_sizes(kernels, dtype):
    for rows, width in (8, 40), (3, 12), (0, 8), (7, 36):

        def op(x, residual, weight, bias, rows=rows, width=width):
            x, residual = (
                F.pad(t, (0, 40 - width, 0, 8 - rows), value=torch.nan) for t in (x, residual)
            )
            sizes = {"rows": kernels.size(rows, 8), "width": kernels.size(width, 40, 4)}
            rate = kernels.tensor(0.2)
            y = ek.sliced_layer_norm(x, weight, bias, residual=residual, dropout=rate, **sizes)
            return y[:rows, :width]

        kernels.compare(op, **norm(kernels, rows, width, dtype, 40))
