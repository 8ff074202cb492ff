"""What a decoder's layer attends to."""

from collections.abc import Sequence

import torch
from torch import Tensor

import ehat_kernels as ek

from ..layers.packing import Memory, Packing, Selection, Tokens
from ..layers.sizes import SizeLike


def joined_outputs(
    outputs: Sequence[Tensor], packing: Packing, width: SizeLike, count: SizeLike
) -> Memory:
    """The encoder's last `count` outputs as one memory. A token's rows stay together, so that
    sequences do; the order of keys makes no difference to attention."""
    most = count if isinstance(count, int) else count.capacity
    if most == 1:
        return Memory(outputs[-1], Tokens(width, *packing))
    stacked, key_mask = torch.stack([*outputs[: -most - 1 : -1]], 1).flatten(0, 1), packing.key_mask
    factor = count if isinstance(count, int) else count.value
    if isinstance(packing.offsets, ek.Offsets):
        longer = ek.Offsets([length * most for length in packing.offsets.lengths], stacked.device)
        key_mask = None if key_mask is None else key_mask[:, None].expand(-1, most).flatten()
        return Memory(stacked, Tokens(width, longer, len(stacked), key_mask))
    assert key_mask is not None
    offsets = packing.offsets * factor
    numbers = torch.arange(len(stacked), device=stacked.device)
    tokens = (numbers // factor).clamp(max=len(key_mask) - 1)
    chosen = Selection(tokens * most + numbers % factor, packing, numbers < offsets[-1])
    joined = Tokens(width, offsets, ek.Size(offsets[-1], len(stacked)), key_mask.take(tokens))
    return Memory(chosen.take(stacked), joined)
