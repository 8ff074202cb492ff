"""Triton's matmuls through tensor descriptors, and weight gradients that are split over tokens."""

from functools import partial

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels.backends.interface import LinearSpec
from ehat_kernels.backends.triton import TritonKernels, tiles
from ehat_kernels.backends.triton.matmul import launchers
from ehat_kernels.size import capacity, read

from ..support.backends import DTYPES, HAS_GPU, TRITON, restride
from ..support.tiles import descriptor_rows, forget_tables, noted_launches, table_with
from .test_linear import (  # noqa: F401, since they run here again, with this file's fixtures
    layer,
    test_any_shape_and_strides,
    test_autocast_keeps_fp32_gradients,
    test_large_small_large_sizes_on_the_same_buffers,
    test_more_than_one_block_in_each_dimension,
    test_qkv_in_one_call,
    test_reads_only_the_active_block,
)

pytestmark = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() < (9, 0), reason="descriptors need sm_90"
)

TILE = tiles.Tile(64, 64, 64, 4, 3, resident=1)
UNTOUCHED = 7.0


@pytest.fixture(params=DTYPES[1:], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=[TRITON])
def triton(request, monkeypatch):
    """With three processors, each program has several tiles."""
    monkeypatch.setattr(tiles, "processors", lambda device: 3)
    with request.param.chosen(), table_with(descriptor_rows(TILE), request.param.device):
        yield request.param


class Roomy:
    """Repeats a call as graph replay makes it: with sizes on the device, in larger buffers whose
    strides suit descriptors. NaN lies around each input's active block."""

    def __init__(self, spec, device):
        self.m, self.k, self.n = used = [read(size) for size in spec[:3]]
        sizes = [
            ek.Size(
                torch.tensor(value, dtype=torch.int32, device=device),
                capacity=capacity(size) // 8 * 8 + 16,
                multiple=1 if value % 4 else 4,
            )
            for size, value in zip(spec[:3], used, strict=True)
        ]
        self.spec = LinearSpec(*sizes, *spec[3:])
        self._room = dict(zip("mkn", map(capacity, sizes), strict=True))

    def _block(self, dims):
        return tuple(slice(getattr(self, dim)) for dim in dims)

    def widen(self, x, dims, fill=torch.nan):
        if x is None:
            return None
        wide = x.new_full([self._room[dim] for dim in dims], fill)
        if dims == "nk" and x.stride(0) == 1:
            wide = restride(wide, "transposed")
        wide[self._block(dims)] = x[self._block(dims)]
        return wide

    def copy_back(self, wide, x, dims, outside=UNTOUCHED):
        if x is not None:
            x[self._block(dims)] = wide[self._block(dims)]
            wide[self._block(dims)] = outside
            assert (wide == outside).all(), "something was stored outside the active block"


def roomy_forward(spec, x, weights, biases, outs, slope):
    call = Roomy(spec, x.device)
    wide = [call.widen(out, "mn", UNTOUCHED) for out in (*outs, slope)]
    weights, biases = [call.widen(w, "nk") for w in weights], [call.widen(b, "n") for b in biases]
    launchers.linear_forward(call.spec, call.widen(x, "mk"), weights, biases, wide[:-1], wide[-1])
    for pair in zip(wide, (*outs, slope), strict=True):
        call.copy_back(*pair, "mn")


def roomy_input_grad(spec, grads, weights, x_grad, slope, addend):
    call = Roomy(spec, x_grad.device)
    grads, weights = [call.widen(g, "mn") for g in grads], [call.widen(w, "nk") for w in weights]
    wide, extras = (
        call.widen(x_grad, "mk", UNTOUCHED),
        [call.widen(x, "mk") for x in (slope, addend)],
    )
    launchers.linear_input_grad(call.spec, grads, weights, wide, *extras)
    call.copy_back(wide, x_grad, "mk")


def roomy_parameter_grads(spec, grads, x, weight_grads, bias_grads):
    call = Roomy(spec, x.device)
    weights = [call.widen(grad, "nk", UNTOUCHED).contiguous() for grad in weight_grads]
    biases = [call.widen(grad, "n", UNTOUCHED) for grad in bias_grads]
    grads = [call.widen(grad, "mn") for grad in grads]
    launchers.linear_parameter_grads(call.spec, grads, call.widen(x, "mk"), weights, biases)
    for wide, grad in zip((*weights, *biases), (*weight_grads, *bias_grads), strict=True):
        if grad is not None:
            call.copy_back(wide, grad.zero_(), "nk"[: grad.dim()], outside=0)


@pytest.fixture
def kernels(triton, monkeypatch):
    """Every 16-bit product goes through descriptors."""

    def described(launcher):
        def launch(spec, *arguments):
            with noted_launches() as launches:
                launcher(spec, *arguments)
            assert {noted["DESCRIPTORS"] for noted in launches} == {spec.dtype != torch.float32}

        return staticmethod(launch)

    monkeypatch.setattr(TritonKernels, "linear_forward", described(roomy_forward))
    monkeypatch.setattr(TritonKernels, "linear_input_grad", described(roomy_input_grad))
    monkeypatch.setattr(TritonKernels, "linear_parameter_grads", described(roomy_parameter_grads))
    return triton


def test_an_ffn_with_its_slope_and_its_residual(kernels, dtype):
    def op(x, up, down, scale):
        norm = ek.AddNorm(scale, None, 1e-5, 0.0)
        return ek.sliced_feed_forward(x, [up, down], None, 76, add_norm=norm)

    up, down = layer(kernels, 70, 76, 44, dtype), layer(kernels, 70, 44, 76, dtype)
    scale = kernels.randn(44, dtype=dtype)
    kernels.compare(op, x=up["x"], up=up["weight"], down=down["weight"], scale=scale)


def uses_descriptors(backend, inputs, n):
    """In the forward pass, the input's gradient and the weight's."""
    with noted_launches() as launches:
        backend.compare(partial(ek.sliced_linear, out_features=n), **inputs)
    return [launch["DESCRIPTORS"] for launch in launches]


@pytest.mark.parametrize(
    ("n", "k", "spare", "expected"),
    [
        (24, 16, 8, [True, True, True]),
        (24, 12, 4, [False, True, False]),
        (20, 16, 8, [True, False, False]),
        (24, 16, 4, [False, False, True]),
    ],
)
def test_other_strides_go_to_the_pointer_kernels(triton, n, k, spare, expected):
    inputs = layer(triton, 9, n, k, torch.float16, (8, spare))
    assert uses_descriptors(triton, inputs, n) == expected


def test_so_do_other_addresses_and_expanded_inputs(triton):
    inputs = layer(triton, 9, 24, 16, torch.float16, (8, 8))
    shifted = triton.randn(32, 32, dtype=torch.float16)[:, 4:]
    assert uses_descriptors(triton, inputs | {"weight": shifted}, 24) == [False, False, True]
    expanded = inputs["x"][:1].expand(9, 16)
    assert uses_descriptors(triton, inputs | {"x": expanded}, 24) == [False, True, False]


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_sizes_of_zero(kernels, sizes):
    op = partial(ek.sliced_linear, out_features=sizes[1])
    kernels.compare(op, **layer(kernels, *sizes, torch.float16, (8, 8)))


def test_no_descriptor_is_used_without_a_table(triton):
    forget_tables()
    assert not any(name.endswith(tiles.DESCRIBED) for name in tiles.DEFAULTS)
    inputs = layer(triton, 9, 24, 16, torch.float16, (8, 8))
    assert uses_descriptors(triton, inputs, 24) == [False] * 3


@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("mode", ["fill", "add", "add transposed"])
@pytest.mark.parametrize(("tokens", "n", "k"), [(300, 68, 36), (70, 5, 67), (0, 4, 4)])
def test_parameter_gradients(triton, monkeypatch, is_described, splits, mode, tokens, n, k):
    """Small whole numbers make every sum exact. Only the weights' gradients are ever added to."""
    monkeypatch.setattr(tiles, "_TOKENS_PER_SPLIT", 64)
    monkeypatch.setattr(tiles, "processors", lambda device: 132)
    tile, row = TILE._replace(splits=splits), "weight gradient, small"
    rows = {row: tile, row + tiles.DESCRIBED: tile if is_described else None}

    def whole_numbers(width, used):
        x = torch.full((320, width), torch.nan, dtype=torch.float16, device=triton.device)
        x[:tokens, :used] = torch.randint(-3, 4, (tokens, used))
        return x

    multiple = 1 if n % 4 else 4
    sizes = triton.size(tokens, 320), triton.size(k, 72, multiple), triton.size(n, 80, multiple)
    x, grads = whole_numbers(72, k), [whole_numbers(80, n) for _ in range(2)]
    layout = "transposed" if mode == "add transposed" else "contiguous"
    weight_grads = [restride(x.new_full((140, 76), UNTOUCHED).float(), layout) for _ in grads]
    bias_grads = [x.new_full((140,), UNTOUCHED).float() for _ in grads]
    with table_with(rows, triton.device), noted_launches() as launches:
        spec = LinearSpec(*sizes, torch.float16)
        launchers.linear_parameter_grads(spec, grads, x, weight_grads, bias_grads, mode != "fill")
    assert len(launches) == (2 if splits > 1 else 1)
    assert launches[0]["DESCRIPTORS"] == is_described
    for grad, weight_grad, bias_grad in zip(grads, weight_grads, bias_grads, strict=True):
        grad = grad[:tokens, :n].float()
        expected = torch.full_like(weight_grad, 0 if mode == "fill" else UNTOUCHED)
        expected[:n, :k] += grad.T @ x[:tokens, :k].float()
        assert torch.equal(weight_grad, expected)
        assert torch.equal(bias_grad[:n], grad.sum(0)) and not bias_grad[n:].any()


@pytest.mark.parametrize(
    ("tokens", "height", "count", "splits"),
    [
        (2048, 768, 1, 1),
        (4096, 768, 1, 4),
        (12288, 768, 1, 7),
        (12288, 768, 3, 2),
        (12288, 3072, 1, 1),
    ],
)
def test_only_a_long_gradient_that_leaves_the_card_idle_is_split(tokens, height, count, splits):
    call = tokens // tiles.GRAIN, height, 768, count, torch.bfloat16, "tf32", torch.device("cpu")
    assert tiles.matmul_plan("weight gradient", *call)[0].splits == splits
