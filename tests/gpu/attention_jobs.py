"""Jobs for `tests.support.offline` that compile attention for a fixed head size."""

from dataclasses import asdict

import torch
import triton

import ehat_kernels as ek

from ..support.driver import pretend_driver
from ..support.offline import inspect


def compile_passes(arch, size, *features):
    """The launches of a packed bf16 batch's forward and backward passes, with their loops."""
    launches, size = [], int(size)
    report = pretend_driver(int(arch), lambda launch: launches.append(inspect(launch.kernel)))

    def on_device(value):
        return ek.Size(torch.tensor(value, dtype=torch.int32), value)

    key_heads = 2 if "grouped" in features else 4
    q, k, v = (
        torch.zeros(300, heads * size, dtype=torch.bfloat16, requires_grad=True)
        for heads in (4, key_heads, key_heads)
    )
    out = ek.attention(
        q,
        k,
        v,
        on_device(4),
        head_size=size,
        num_key_heads=on_device(key_heads) if "grouped" in features else None,
        offsets=torch.tensor([0, 200, 300], dtype=torch.int32),
        key_mask=torch.ones(300, dtype=torch.bool) if "masked" in features else None,
        causal="causal" in features,
        window=100 if "windowed" in features else None,
        dropout=0.1 if "dropout" in features else 0.0,
    )
    out.backward(torch.zeros_like(out))
    return {"triton": triton.__version__, "launches": launches, "driver": asdict(report)}
