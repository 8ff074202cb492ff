"""Measures the sizes from which `auto` should give a call to the library.

`auto` chooses in eager steps, so these times include Python's, in both passes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends import use_backend
from ..offsets import Offsets
from ..ops.attention import attention
from ..ops.linear import sliced_linear
from . import timing
from .compiling import compile_launches

# Tokens, output features and input features.
PRODUCTS = [(2**n, 1024, 1024) for n in range(9, 14)] + [(2**n, 4096, 2048) for n in range(11, 15)]
# Sequences, their length, heads and the head size.
BATCHES = [(8, 128, 12, 64), (32, 128, 12, 64), (32, 256, 12, 64), (32, 512, 12, 64)]
BATCHES += [(8, 2048, 12, 64)]

Call = Callable[[str], object]  # takes the back end


def _both_passes(op: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Call:
    def call(backend: str) -> object:
        with use_backend(backend), torch.autocast(grad.device.type, grad.dtype):
            return torch.autograd.grad(op(*inputs), inputs, grad)

    return call


def _products(device: torch.device) -> Iterator[tuple[int, Call]]:
    for m, n, k in PRODUCTS:
        inputs = [torch.randn(s, device=device, requires_grad=True) for s in ((m, k), (n, k), (n,))]
        grad = torch.randn(m, n, dtype=torch.bfloat16, device=device)
        yield m * n * k, _both_passes(sliced_linear, inputs, grad)


def _batches(device: torch.device) -> Iterator[tuple[int, Call]]:
    for sequences, length, heads, size in BATCHES:
        shape = sequences * length, heads * size
        grad, *qkv = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(4))
        op = partial(attention, num_heads=heads, offsets=Offsets([length] * sequences, device))
        yield grad.numel() * length, _both_passes(op, [x.requires_grad_() for x in qkv], grad)


_SWEEPS = {"product": _products, "attention": _batches}


def compile_for(name: str, device: torch.device) -> None:
    compile_launches(partial(call, "triton") for _, call in _SWEEPS[name](device))


def measure(name: str, device: torch.device) -> int:
    """The least multiply-adds from which the library wins every call. It keeps those that are
    larger than any that was timed."""
    library_wins = {}
    for work, call in _SWEEPS[name](device):
        ours, theirs = (timing.eager(partial(call, backend)) for backend in ("triton", "library"))
        library_wins[work] = theirs < ours
    last_loss = max((work for work, wins in library_wins.items() if not wins), default=0)
    return min((work for work in library_wins if work > last_loss), default=2 * last_loss)
