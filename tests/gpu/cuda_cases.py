"""The CUDA C++ kernels against the reference, on a GPU or compiled for the host.

`python -m tests.gpu.cuda_cases LIBRARY` runs them through the real Python launchers and bindings,
with a host build of the module in place of the real one.
"""

import importlib.util
import sys
from unittest import mock

import torch
import torch.nn.functional as F

import ehat_kernels as ek
from ehat_kernels.check.compare import assert_accurate, poisoned_buffers

from ..support.backends import DTYPES, Backend, poison_outside, restride


def compare_forward(backend, op, *inputs, autocast=None):
    def run(name, tensors, autocast):
        with (
            torch.no_grad(),
            ek.use_backend(name),
            torch.autocast(backend.device, autocast, bool(autocast)),
        ):
            return op(*tensors)

    from ehat_kernels.backends import triton

    # Handing a call to Triton would test nothing here.
    with (
        poisoned_buffers(),
        mock.patch.multiple(triton.TritonKernels, linear_forward=None, attention_forward=None),
    ):
        got = run(backend.name, inputs, autocast)
    plain, exact = run("torch", inputs, autocast), run("torch", [x.double() for x in inputs], None)
    assert_accurate("the output", got, plain, exact, got.dtype)


def check_linear(backend, dtype):
    for layout in "contiguous", "transposed":
        check_linear_in(layout, backend, dtype)


def check_linear_in(layout, backend, dtype):
    cases = [
        (1, 9, 1100, 1104, "gelu"),  # two chunks, and a row that ends inside a vector
        (3, 5, 59, 59, "relu"),  # rows at unaligned addresses, and nothing after the last one
        (4, 11, 540, 768, "gelu_tanh"),
        (2, 16, 130, 136, None),
        (0, 3, 8, 8, None),
    ]
    for rows, n, k, stride, activation in cases:
        weight = poison_outside(backend.randn(n, stride, dtype=dtype, scale=k**-0.5), n, k)
        weight = restride(weight, layout)
        x, bias = (restride(backend.randn(*s, dtype=dtype), "stepped") for s in ((rows, k), (n,)))
        compare_forward(
            backend, lambda *a, f=activation: ek.sliced_linear(*a, activation=f), x, weight, bias
        )

    def qkv(x, *weights):
        sizes = {"in_features": backend.size(20, 32, 4), "rows": backend.size(2, 4)}
        outs = ek.sliced_qkv(x, weights, None, backend.size(6, 12), **sizes)
        return torch.stack(outs)[:, :2, :6]

    weights = [restride(poison_outside(backend.randn(12, 32), 6, 20), layout) for _ in range(3)]
    x = poison_outside(backend.randn(4, 32), 2, 20)
    compare_forward(backend, qkv, x, *weights, autocast=None if dtype == torch.float32 else dtype)


def check_attention(backend, dtype):
    def inputs(batch, keys, width):
        return [backend.randn(batch, n, width, dtype=dtype) for n in (1, keys, keys)]

    for heads, size, keys in (2, 64, 37), (2, 45, 5), (1, 300, 3), (2, 2, 0):
        compare_forward(
            backend, lambda *qkv, h=heads: ek.attention(*qkv, h), *inputs(1, keys, heads * size)
        )

    def grouped(q, k, v):
        k, v = (F.pad(x[..., :10], (0, 5), value=torch.nan) for x in (k, v))
        return ek.attention(q, k, v, 6, num_key_heads=backend.size(2, 3), causal=True, window=4)

    compare_forward(backend, grouped, *inputs(2, 7, 30))
    mask = backend.randn(2, 24) > 0
    mask[1] = False

    def cached(q, k, v):
        k, v = (
            F.pad(x, (0, 4, 0, 4), value=torch.nan).where(mask[..., None], torch.nan)
            for x in (k, v)
        )
        sizes = {"width": backend.size(12, 16), "key_length": backend.size(20, 24)}
        options = {"key_mask": mask, "causal": True, "window": 18, "scale": backend.tensor(0.3)}
        return ek.attention(F.pad(q, (0, 4)), k, v, backend.size(2, 3), **sizes, **options)[
            ..., :12
        ]

    compare_forward(backend, cached, *inputs(2, 20, 12))


def main(library):
    spec = importlib.util.spec_from_file_location("ehat_kernels._cuda", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from ehat_kernels.backends import cuda

    torch.manual_seed(0)
    cuda.device_type, cuda._target = lambda: "cpu", lambda device: (1, 0)
    for dtype in DTYPES:
        check_linear(Backend("cuda", "cpu"), dtype)
        check_attention(Backend("cuda", "cpu"), dtype)

    cuda._target = lambda device: (7, 0)
    try:
        check_linear(Backend("cuda", "cpu"), torch.float32)
    except RuntimeError as error:
        print(error)


if __name__ == "__main__":
    main(sys.argv[1])
