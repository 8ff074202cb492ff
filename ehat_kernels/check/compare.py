"""The accuracy rule: against float64, at most twice the error of plain PyTorch, plus a floor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from ..backends import host, use_backend
from .masks import kernel_masks

Op = Callable[..., Tensor | Sequence[Tensor]]

# In units of the last place of the largest value. fp32 also sums in another order than torch.
_FLOOR = {torch.float32: 8, torch.bfloat16: 1, torch.float16: 1}


def assert_accurate(
    name: str, got: Tensor, plain: Tensor, exact: Tensor, dtype: torch.dtype
) -> None:
    if got.shape != plain.shape or got.dtype != plain.dtype:
        raise AssertionError(f"{name} is {got.shape} {got.dtype}, not {plain.shape} {plain.dtype}")
    if got.numel() == 0:
        return
    error, plain_error = ((x.double() - exact).abs().max().item() for x in (got, plain))
    floor = _FLOOR[dtype] * torch.finfo(dtype).eps * max(exact.abs().max().item(), 1)
    if not error <= 2 * plain_error + floor:  # NaN fails
        raise AssertionError(f"{name} is off by {error:.3g}; plain PyTorch by {plain_error:.3g}")


@contextmanager
def poisoned_buffers() -> Iterator[None]:
    """Makes `torch.empty` return NaN, so that reading what was never written shows. That takes
    torch's deterministic mode, of which the kernels are not told: it would change them."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with mock.patch.object(host, "must_repeat_exactly", lambda: False):
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def outputs_and_grads(
    op: Op, inputs: dict[str, Tensor], backend: str, autocast: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Runs forward and backward with fixed seeds. The inputs keep their strides."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    device = next(iter(inputs.values())).device
    torch.manual_seed(0)
    with use_backend(backend), torch.autocast(device.type, autocast, enabled=autocast is not None):
        result = op(**leaves)
    outs = [result] if isinstance(result, Tensor) else list(result)
    generator = torch.Generator().manual_seed(1)
    # bf16 values below fp16's smallest step would differ between the dtypes; these do not.
    grads = [(torch.randint(-64, 65, o.shape, generator=generator) / 32).to(o) for o in outs]
    torch.autograd.backward(outs, grads)
    found = {f"output {i}": out.detach() for i, out in enumerate(outs)}
    for name, leaf in leaves.items():
        found[f"{name}'s gradient"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return found


def compare(
    op: Op, inputs: dict[str, Tensor], backend: str, autocast: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Checks the outputs of `op(**inputs)` and all gradients, and returns them."""
    dtype = autocast or next(iter(inputs.values())).dtype
    with kernel_masks():
        with poisoned_buffers():
            got = outputs_and_grads(op, inputs, backend, autocast)
        plain = outputs_and_grads(op, inputs, "torch", autocast)
        exact = outputs_and_grads(op, {name: x.double() for name, x in inputs.items()}, "torch")
    for name in got:
        assert_accurate(name, got[name], plain[name], exact[name], dtype)
    return got
