"""Bad arguments get an error that names the value and the limit, before any kernel runs."""

import contextvars
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import ones

import ehat_kernels as ek
from ehat_kernels import backends


def size(value, capacity, multiple=1):
    return ek.Size(torch.tensor(value, dtype=torch.int32), capacity, multiple)


def attend(*args, shape=(1, 3, 8), **options):
    return ek.attention(ones(shape), ones(shape), ones(shape), *args, **options)


def attend_packed(offsets, **options):
    return attend(2, shape=(5, 8), offsets=torch.tensor(offsets), **options)


def project(heads, count=4, **options):
    return ek.sliced_multi_head_attention(
        ones(1, 2, 8), [ones(8, 8)] * count, None, heads, **options
    )


BAD_CALLS = {
    "out_features is 7, but the weight allows 0 to 6": lambda: ek.sliced_linear(
        ones(2, 4), ones(6, 4), None, 7
    ),
    "out_features is -1": lambda: ek.sliced_linear(ones(2, 4), ones(6, 4), None, -1),
    "out_features must be an int or a Size, not 2.5": lambda: ek.sliced_linear(
        ones(4), ones(6, 4), None, 2.5
    ),
    "in_features is 5, but the weight allows 0 to 4": lambda: ek.sliced_linear(
        ones(2, 5), ones(6, 4)
    ),
    "out_features is 6, but the bias allows 0 to 5": lambda: ek.sliced_linear(
        ones(4), ones(6, 4), ones(5)
    ),
    "rows is 3, but x's first dimension allows 0 to 2": lambda: ek.sliced_linear(
        ones(2, 4), ones(6, 4), rows=3
    ),
    "capacity 8, but the weight allows 0 to 6": lambda: ek.sliced_linear(
        ones(4), ones(6, 4), None, size(2, 8)
    ),
    r"weight must have 2 dimensions, not the shape \[4\]": lambda: ek.sliced_linear(
        ones(4), ones(4)
    ),
    "weight is torch.float16, but x is torch.float32": lambda: ek.sliced_linear(
        ones(4), ones(6, 4).half()
    ),
    "weight is on meta, but x is on cpu": lambda: ek.sliced_linear(
        ones(4), ones(6, 4, device="meta")
    ),
    "x must be float32.* not torch.int64": lambda: ek.sliced_linear(
        ones(4).long(), ones(6, 4).long()
    ),
    "activation must be one of .* not 'swish'": lambda: ek.sliced_linear(
        ones(4), ones(6, 4), activation="swish"
    ),
    "width is 5, but the norm's weight allows 0 to 4": lambda: ek.sliced_layer_norm(
        ones(5), ones(4)
    ),
    "width is 32769, but LayerNorm allows 1 to 32768": lambda: ek.sliced_layer_norm(ones(32769)),
    r"residual is \[3\], but x is \[4\]": lambda: ek.sliced_layer_norm(ones(4), residual=ones(3)),
    "width is 5, but the table allows 0 to 4": lambda: ek.sliced_embedding(
        ones(1).long(), ones(3, 4), 5
    ),
    "ids must be int64 or int32, not torch.float32": lambda: ek.sliced_embedding(
        ones(1), ones(3, 4)
    ),
    "between 0 and 1, not 1.5": lambda: ek.dropout(ones(3), 1.5),
    "3 heads do not divide the width 8": lambda: attend(3),
    "num_heads is 0": lambda: attend(0),
    "3 heads of size 4 do not fit the width 8": lambda: attend(3, head_size=4),
    "window must be at least 1, not 0": lambda: attend(2, window=0),
    "key_length is 4, but the number of keys allows 0 to 3": lambda: attend(2, key_length=4),
    r"key_mask is \[1, 2\], but the keys are \[1, 3\]": lambda: attend(
        2, key_mask=ones(1, 2).bool()
    ),
    "key_mask must be boolean or integer": lambda: attend(2, key_mask=ones(1, 3)),
    "batch sizes differ": lambda: ek.attention(ones(2, 3, 8), ones(1, 3, 8), ones(1, 3, 8), 2),
    r"k is \[1, 3, 8\], but v is \[1, 2, 8\]": lambda: ek.attention(
        ones(1, 3, 8), ones(1, 3, 8), ones(1, 2, 8), 2
    ),
    "offsets end at 6, but there are only 5 rows": lambda: attend_packed([0, 6]),
    "offsets must start at 0, not -1": lambda: attend_packed([-1, 5]),
    "must not decrease, but 2 follows 9": lambda: attend_packed([0, 9, 2, 5]),
    "2 offsets, but 3 key_offsets": lambda: attend_packed(
        [0, 5], key_offsets=torch.tensor([0, 1, 5])
    ),
    "length must be at least 0, not -1": lambda: ek.Offsets([2, -1], "cpu"),
    "offsets end at 7, but there are only 5": lambda: attend(
        2, shape=(5, 8), offsets=ek.Offsets([3, 4], "cpu")
    ),
    "5 heads do not divide the width 8": lambda: project(5),
    "expected 4 weights and 4 biases, not 3": lambda: project(2, count=3),
    "memory_width is 9, but the key weight allows 0 to 8": lambda: project(2, memory=ones(1, 2, 9)),
    "ffn_size is 6, but the second weight allows 0 to 4": lambda: ek.sliced_feed_forward(
        ones(4), [ones(6, 4)] * 2
    ),
    "must be a torch.int32 tensor, not torch.int64": lambda: ek.Size(torch.tensor(1), 4),
    r"capacity \(6\) must be .* multiple \(4\)": lambda: size(4, 6, 4),
    r"betas .* not \(0.9, 1.0\)": lambda: ek.SlicedAdamW([ones(1)], betas=(0.9, 1.0)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_bad_call(name, message):
    with ek.use_backend(name), pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message]()


@pytest.mark.parametrize("value", [9, -4])
def test_a_size_outside_its_capacity_is_refused_or_clamped(kernels, value):
    x, weight, out_features = kernels.randn(2, 4), kernels.randn(8, 4), kernels.size(value, 8)
    if kernels.name.startswith(("cpu", "library")):
        with pytest.raises(ValueError, match=f"holds {value}, outside 0 to its capacity of 8"):
            ek.sliced_linear(x, weight, None, out_features)
    else:
        used = min(max(value, 0), 8)
        got = ek.sliced_linear(x, weight, None, out_features)
        torch.testing.assert_close(got[:, :used], x @ weight[:used].T)


def test_what_changes_after_the_forward_pass_is_checked_again():
    x, weight = ones(5, 8, requires_grad=True), ones(6, 8, requires_grad=True)
    offsets, ids, heads = torch.tensor([0, 5]), torch.tensor([1]), size(2, 4)
    with ek.use_backend("cpu"):
        outs = {
            r"needs \[6, 8\] elements .* shape \[2, 2\]": ek.sliced_linear(x, weight),
            "offsets end at 99": ek.attention(x, x, x, 2, offsets=offsets),
            "id 77 is out of range": ek.sliced_embedding(ids, x),
            "3 heads do not divide": ek.attention(x[None], x[None], x[None], heads),
        }
    weight.data = ones(2, 2)
    offsets.data[1], ids.data[0] = 99, 77
    heads.value.data.fill_(3)
    for message, out in outs.items():
        with pytest.raises((ValueError, IndexError), match=message):
            out.sum().backward()


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("gpu", ones(1), "no back end 'gpu'; choose one of auto, torch"),
        ("cpu:mmx", ones(1), "but not mmx"),
        ("cpu", ones(1).double(), "not torch.float64"),
        ("cpu", ones(1, device="meta"), "runs on cpu tensors, not on meta"),
    ],
)
def test_a_named_back_end_never_falls_back(name, x, message, monkeypatch):
    with pytest.raises(ek.BackendError, match=message), ek.use_backend(name):
        ek.sliced_linear(x, x[None])
    monkeypatch.setenv("EHAT_BACKEND", name)
    with pytest.raises(ek.BackendError, match=message):
        ek.sliced_linear(x, x[None])


def test_triton_without_a_gpu_is_an_error_and_a_missing_extension_a_warning():
    program = """
import sys, pytest, torch, ehat_kernels as ek
sys.modules["ehat_kernels._cpu"] = None
for name in "triton", "cpu":
    with pytest.raises(ek.BackendError, match=f"{name} back end cannot run"), ek.use_backend(name):
        pass
with pytest.warns(UserWarning, match="falls back to plain PyTorch"):
    assert ek.sliced_linear(torch.ones(2), torch.ones(1, 2)).item() == 2
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_auto_serves_float64_with_the_reference():
    assert ek.sliced_linear(ones(2).double(), ones(1, 2).double()).item() == 2


def test_the_choice_of_back_end_belongs_to_its_thread():
    cpu, seen = (torch.device("cpu"), torch.float32), []
    with ek.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(backends.select(*cpu)))
        thread.start()
        thread.join()
        assert backends.select(*cpu) is None
    assert seen == [backends.select(*cpu)] != [None]


def test_the_choice_reaches_a_gpus_backward_pass():
    """That runs in autograd's own thread, whose Python context is empty."""
    x, seen, gpu = ones(1, requires_grad=True), [], torch.device("cuda")
    x.register_hook(lambda _: seen.append(contextvars.Context().run(backends._asked_for, gpu)))
    with ek.use_backend("torch"):
        x.sum().backward()
    x.sum().backward()
    assert seen == ["torch", "auto"]


def test_choices_nest():
    with ek.use_backend("torch"):
        with ek.use_backend("cpu"):
            assert ek.active_backend("cpu") == "cpu"
        assert ek.active_backend("cpu") == "torch"
    assert ek.active_backend("cpu") == "cpu"
