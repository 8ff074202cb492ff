"""What torch's libraries can do on a device."""

from typing import NamedTuple

import torch


class Abilities(NamedTuple):
    is_gpu: bool = False
    has_flash: bool = False  # attention over packed sequences
    widens: bool = False  # 16-bit products go straight into an fp32 matrix


def abilities_of(device: torch.device) -> Abilities:
    if device.type != "cuda":
        return Abilities()
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return Abilities(is_gpu=True)
    has_flash = torch.backends.cuda.is_flash_attention_available()
    return Abilities(is_gpu=True, has_flash=has_flash, widens=widens(device))


def widens(device: torch.device) -> bool:
    """Tried on a block of a matrix, since releases of torch differ in what `out_dtype` takes."""
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    whole = torch.ones(16, 16, dtype=torch.float32, device=device)
    block = whole[:8, :8]
    try:
        torch.mm(x.T, x, out_dtype=torch.float32, out=block)
        torch.addmm(block, x.T, x, out_dtype=torch.float32, out=block)
    except (RuntimeError, TypeError):
        return False
    return bool((block == 16).all() and whole.sum() == 64 * 16 + 192)
