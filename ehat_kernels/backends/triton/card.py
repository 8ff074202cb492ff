"""Finds out whether Triton can serve a card, before any op depends on it."""

import torch
import triton.language as tl

from .launch import Kernel

LEAST_CAPABILITY = (8, 0)  # on older cards, Triton's matmuls miss the tensor cores


@Kernel
def trial_kernel(out: tl.tensor, value: tl.int32) -> None:
    tl.store(out, value)


def check(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if torch.version.hip:
        raise LookupError("eHAT's kernels are for NVIDIA's cards")
    if (capability := torch.cuda.get_device_capability(device)) < LEAST_CAPABILITY:
        raise LookupError(
            f"{torch.cuda.get_device_name(device)} has the compute capability "
            f"{capability[0]}.{capability[1]}, and eHAT's kernels need 8.0"
        )
    try_a_launch(device)


def try_a_launch(device: torch.device) -> None:
    """The first launch builds Triton's launcher, which takes a C compiler and Python's headers."""
    out = torch.zeros(1, dtype=torch.int32, device=device)
    try:
        for value in 1, 7:  # the second takes the short cut
            trial_kernel(1, out.device, out, value)
    except Exception as error:
        raise LookupError(f"Triton cannot launch a kernel: {str(error)[:300]}") from error
    if out.item() != 7:
        raise LookupError("a kernel that Triton launched had no effect")
