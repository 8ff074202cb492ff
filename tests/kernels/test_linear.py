from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import ehat_kernels as ek
from ehat_kernels.check.compare import compare

from ..support.backends import DTYPES, LAYOUTS, is_zero_outside, poison_outside, restride

ACTIVATIONS = [None, "gelu", "gelu_tanh", "relu", "silu"]


def layer(backend, rows, n, k, dtype=torch.float32, spare=(7, 12)):
    """An input, and super parameters that are NaN outside the active block."""
    weight = backend.randn(n + spare[0], k + spare[1], dtype=dtype, scale=max(k, 1) ** -0.5)
    return {
        "x": backend.randn(rows, k, dtype=dtype),
        "weight": poison_outside(weight, n, k),
        "bias": poison_outside(backend.randn(n + spare[0], dtype=dtype), n),
    }


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_reads_only_the_active_block(kernels, dtype, activation):
    op = partial(ek.sliced_linear, out_features=111, activation=activation)
    got = kernels.compare(op, **layer(kernels, 37, 111, 59, dtype))
    assert is_zero_outside(got["weight's gradient"], 111, 59)
    assert is_zero_outside(got["bias's gradient"], 111)


def test_equals_slicing_by_hand(backend):
    x, weight, bias = layer(backend, 5, 9, 6).values()
    expected = F.gelu(F.linear(x, weight[:9, :6], bias[:9]), approximate="tanh")
    torch.testing.assert_close(
        ek.sliced_linear(x, weight, bias, 9, activation="gelu_tanh"), expected
    )


@pytest.mark.parametrize("autocast", DTYPES[1:])
@pytest.mark.parametrize(("n", "k"), [(72, 40), (60, 44), (33, 21)])
def test_autocast_keeps_fp32_gradients(kernels, autocast, n, k):
    op = partial(ek.sliced_linear, out_features=n, activation="gelu")
    got = kernels.compare(op, autocast, **layer(kernels, 70, n, k, spare=(8, 8)))
    assert got["output 0"].dtype == autocast
    assert got["weight's gradient"].dtype == torch.float32


@pytest.mark.parametrize("shape", [(2400, 50, 20), (200, 830, 30), (203, 20, 830)])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_more_than_one_block_in_each_dimension(kernels, shape, dtype):
    kernels.compare(
        partial(ek.sliced_linear, out_features=shape[1]), **layer(kernels, *shape, dtype)
    )


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(1, 1601, 67), (5, 61, 1030), (7, 3, 16), (16, 111, 59)])
def test_a_few_rows_stream_the_weight_in_either_layout(kernels, dtype, layout, shape):
    inputs = layer(kernels, *shape, dtype)
    inputs["weight"] = restride(inputs["weight"], layout)
    kernels.compare(partial(ek.sliced_linear, out_features=shape[1], activation="gelu"), **inputs)


@pytest.mark.parametrize(
    "shape", [(32, 801, 67), (56, 61, 1030), (57, 801, 67), (65, 61, 1030), (192, 5, 16)]
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_sentences_rows_leave_the_weight_in_place(kernels, shape, dtype):
    op = partial(ek.sliced_linear, out_features=shape[1], activation="gelu")
    kernels.compare(op, **layer(kernels, *shape, dtype))


@given(
    shape=st.tuples(st.integers(0, 70), st.integers(0, 70), st.integers(0, 70)),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(ACTIVATIONS[:3]),
    with_bias=st.booleans(),
)
def test_any_shape_and_strides(kernels, shape, layouts, dtype, activation, with_bias):
    inputs = layer(kernels, *shape, dtype)
    inputs = {
        name: restride(x, layout) for (name, x), layout in zip(inputs.items(), layouts, strict=True)
    }
    if not with_bias:
        del inputs["bias"]
    kernels.compare(
        partial(ek.sliced_linear, out_features=shape[1], activation=activation), **inputs
    )


@pytest.mark.parametrize("batch_shape", [(), (2, 5), (2, 1, 3), (0, 4)])
def test_leading_dimensions(kernels, batch_shape):
    inputs = layer(kernels, 1, 10, 8) | {"x": kernels.randn(*batch_shape, 8)}
    got = kernels.compare(partial(ek.sliced_linear, out_features=10), **inputs)
    assert got["output 0"].shape == (*batch_shape, 10)


@pytest.mark.parametrize("after", [torch.sum, lambda y: y.T, lambda y: y.sum(0), lambda y: y[::2]])
def test_expanded_input_and_strided_gradients(kernels, after):
    def op(x, weight, bias):
        return after(ek.sliced_linear(x.expand(9, 8), weight, bias, 10))

    kernels.compare(op, **layer(kernels, 1, 10, 8))


def test_a_weight_used_twice(kernels):
    def op(x, weight, bias):
        return ek.sliced_linear(ek.sliced_linear(x, weight, bias, 12), weight, bias, 5)

    kernels.compare(op, x=kernels.randn(6, 7), weight=kernels.randn(16, 16), bias=kernels.randn(16))


@pytest.mark.parametrize("unlike", [False, True])
def test_qkv_in_one_call(kernels, dtype, unlike):
    inputs = {"x": kernels.randn(19, 24, dtype=dtype)}
    for name in "qkv":
        parameters = layer(kernels, 1, 36, 24, dtype, (4, 8) if unlike and name == "k" else (12, 4))
        inputs |= {name: parameters["weight"], f"{name}_bias": parameters["bias"]}

    def op(x, q, k, v, q_bias, k_bias, v_bias):
        return ek.sliced_qkv(x, (q, k, v), (q_bias, None if unlike else k_bias, v_bias), 36)

    kernels.compare(op, **inputs)


@pytest.mark.parametrize("multiple", [1, 4])
def test_large_small_large_sizes_on_the_same_buffers(kernels, dtype, multiple):
    rows, n, k = kernels.size(0, 80), kernels.size(0, 72, multiple), kernels.size(0, 48, multiple)
    for values in (80, 72, 48), (3, 12, 20), (0, 4, 4), (67, 68, 44):
        for size, value in zip((rows, n, k), values, strict=True):
            size.value.fill_(value)
        m_used, n_used, k_used = values

        def op(x, weight, bias, values=values):
            x = F.pad(x, (0, 48 - values[2], 0, 80 - values[0]), value=torch.nan)
            y = ek.sliced_linear(x, weight, bias, n, in_features=k, rows=rows, activation="gelu")
            assert y.shape == (80, 72)
            return y[: values[0], : values[1]]

        got = kernels.compare(op, **layer(kernels, *values, dtype, (80 - n_used, 56 - k_used)))
        assert is_zero_outside(got["weight's gradient"], n_used if m_used else 0, k_used)


def test_int_sizes_select_the_leading_block_of_the_input(backend):
    inputs = layer(backend, 4, 6, 5) | {"x": poison_outside(backend.randn(9, 8), 4, 5)}
    op = partial(ek.sliced_linear, out_features=6, in_features=5, rows=4)
    got = backend.compare(op, **inputs)
    assert got["output 0"].shape == (4, 6)
    assert is_zero_outside(got["x's gradient"], 4, 5)


def test_frozen_parameters_and_inference(backend):
    x, weight, bias = layer(backend, 4, 6, 5).values()
    y = ek.sliced_linear(x.requires_grad_(), weight, bias, 6, activation="relu")
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y > 0).float() @ weight[:6, :5])
    with torch.inference_mode():
        torch.testing.assert_close(ek.sliced_linear(x, weight, bias, 6, activation="relu"), y)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_over_their_whole_range(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-1e4, -90, 90])]).to(kernels.device)
    op = partial(ek.sliced_linear, activation=activation)
    kernels.compare(
        lambda x: op(x, weight=x.new_ones(1, 1)) / x.detach().abs().clamp(min=1), x=x[:, None]
    )
    assert op(x.new_full((1, 1), torch.nan), weight=x.new_ones(1, 1)).isnan().all()


@pytest.mark.parametrize("rows", [5, 53, 300])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_cpu_results_do_not_depend_on_the_thread_count(dtype, rows):
    inputs = {"x": torch.randn(rows, 500).to(dtype), "weight": torch.randn(200, 500).to(dtype)}
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 2, 3, 7:
            torch.set_num_threads(count)
            results.append(compare(ek.sliced_linear, inputs, "cpu"))
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
