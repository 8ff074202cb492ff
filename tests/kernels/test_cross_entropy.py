from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ehat_kernels as ek
from ehat_kernels.ops import cross_entropy

from ..support.backends import LAYOUTS, is_zero_outside, poison_outside, restride


@pytest.fixture
def chunks_of_16_rows(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(cross_entropy, "GPU_CHUNK_ROWS", 1)


def problem(backend, rows, classes, width=20, dtype=torch.float32):
    labels = torch.randint(classes, [rows], device=backend.device)
    labels[1::5] = -100
    shapes = {"x": (rows, width), "weight": (classes, 24), "bias": (classes,)}
    return labels, {k: backend.randn(*v, dtype=dtype, scale=0.7) for k, v in shapes.items()}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_it_is_torchs_loss_of_a_sliced_linear(backend, reduction):
    labels, inputs = problem(backend, 12, 37)
    logits = F.linear(inputs["x"], inputs["weight"][:, :20], inputs["bias"])
    options = {"label_smoothing": 0.1, "reduction": reduction}
    inputs["x"] = inputs["x"].view(3, 4, 20)
    got = ek.sliced_cross_entropy(**inputs, labels=labels.view(3, 4).int(), **options)
    torch.testing.assert_close(got, F.cross_entropy(logits, labels, **options))


@pytest.mark.parametrize(("rows", "classes", "smoothing"), [(37, 59, 0.1), (5, 2100, 0), (3, 1, 0)])
def test_chunks_add_up(kernels, dtype, chunks_of_16_rows, rows, classes, smoothing):
    labels, inputs = problem(kernels, rows, classes, dtype=dtype)
    op = partial(ek.sliced_cross_entropy, labels=labels, label_smoothing=smoothing)
    assert is_zero_outside(kernels.compare(op, **inputs)["weight's gradient"], classes, 20)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_autocast(kernels, layout):
    labels, inputs = problem(kernels, 9, 33)
    op = partial(ek.sliced_cross_entropy, labels=restride(labels.float(), layout).long())
    kernels.compare(op, torch.bfloat16, **{k: restride(x, layout) for k, x in inputs.items()})


@pytest.mark.parametrize("rows", [0, 21])
def test_sizes_on_the_device_with_nan_beyond_them(kernels, chunks_of_16_rows, rows):
    labels, inputs = problem(kernels, 50, 40, width=24)
    labels[rows:] = 10**6
    sizes = {"rows": kernels.size(rows, 50), "in_features": kernels.size(12, 24, 4)}

    def op(x, weight, bias):
        x = F.pad(x, (0, 12, 0, 50 - rows), value=torch.nan)
        return ek.sliced_cross_entropy(x, weight, bias, labels, **sizes)

    inputs |= {"x": inputs["x"][:rows, :12], "weight": poison_outside(inputs["weight"], 40, 12)}
    results = kernels.compare(op, **inputs)
    assert (results["output 0"] == 0) == (rows == 0)


def test_extreme_logits_and_no_rows(kernels):
    labels, inputs = problem(kernels, 4, 9)
    inputs["bias"] = kernels.tensor([-torch.inf, 300, *[-300] * 7])
    kernels.compare(partial(ek.sliced_cross_entropy, labels=labels.clamp(1, 8)), **inputs)
    inputs["x"] = inputs["x"][:0]
    assert not kernels.compare(partial(ek.sliced_cross_entropy, labels=labels[:0]), **inputs)[
        "weight's gradient"
    ].any()


def test_backward_twice_and_with_a_frozen_weight(kernels):
    labels, inputs = problem(kernels, 6, 9)
    leaves = inputs["x"].requires_grad_(), inputs["bias"].requires_grad_()
    loss = ek.sliced_cross_entropy(**inputs, labels=labels)
    first = torch.autograd.grad(loss * 2, leaves, retain_graph=True)
    torch.testing.assert_close(first, [2 * grad for grad in torch.autograd.grad(loss, leaves)])


def test_the_logits_are_never_stored(monkeypatch):
    rows, classes = 512, 4000
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", rows * classes // 8)
    x, weight = torch.randn(rows, 8, requires_grad=True), torch.randn(classes, 8).requires_grad_()

    def largest_allocation(backend):
        with ek.use_backend(backend), torch.profiler.profile(profile_memory=True) as profile:
            ek.sliced_cross_entropy(
                x, weight, None, torch.zeros(rows, dtype=torch.int64)
            ).backward()
        return max(event.nbytes() for event in profile.profiler.kineto_results.events())

    assert 8 * largest_allocation("cpu") == largest_allocation("torch") == 4 * rows * classes


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([0, 9])}, IndexError, "label 9 is outside the classes 0 to 8"),
        ({"labels": torch.tensor([0, -1])}, IndexError, "label -1"),
        ({"labels": torch.zeros(2)}, TypeError, "int64 or int32"),
        ({"labels": torch.tensor([0])}, ValueError, r"labels is \[1\], but x is \[2, 4\]"),
        ({"x": torch.zeros(2, 5)}, ValueError, "in_features is 5"),
        ({"reduction": "none"}, ValueError, "'mean' or 'sum'"),
        ({"label_smoothing": 2}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"x": torch.zeros(2, 4), "weight": torch.zeros(9, 4), "labels": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        ek.sliced_cross_entropy(bias=None, **good | change)
