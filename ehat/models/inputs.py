"""A padded batch as a model takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ehat_kernels import Size

from ..errors import InputError
from .layers.sizes import SizeLike

_NEVER_PADDING = torch.iinfo(torch.int32).min


class Inputs(NamedTuple):
    """A forward pass's inputs, each with an entry for every token."""

    ids: Tensor  # beside `embeds`, they only give the shape
    mask: Tensor
    types: Tensor | None = None
    positions: Tensor | None = None
    embeds: Tensor | None = None


def as_inputs(
    ids: Tensor | None,
    mask: Tensor | None,
    types: Tensor | None = None,
    positions: Tensor | None = None,
    embeds: Tensor | None = None,
) -> Inputs:
    """Checks a head's arguments, and fills in those that were left out."""
    if ids is None and embeds is not None:
        if embeds.dim() != 3:
            raise InputError(f"inputs_embeds must be [batch, length, width], not {[*embeds.shape]}")
        device = embeds.device if mask is None else mask.device
        ids = torch.full(embeds.shape[:2], _NEVER_PADDING, device=device)
    elif ids is None or embeds is not None:
        raise InputError("give either input_ids or inputs_embeds")
    check_matrix("input_ids", ids)
    if types is not None:
        per_token(ids, "token_type_ids", types)
    if positions is not None:
        is_shared = positions.shape in (ids.shape[1:], (1, ids.size(1)))
        positions = positions.expand_as(ids) if is_shared else positions
        per_token(ids, "position_ids", positions)
        if mask is None and (positions.diff() != 1).any():
            raise InputError(
                "position_ids jump, which transformers may take for several texts in a row. Give "
                "each text its own row, or pass an attention_mask if they are one"
            )
    return Inputs(ids, per_token(ids, "attention_mask", mask), types, positions, embeds)


def sequences_in_use(batch: Tensor, num_examples: SizeLike | None) -> Tensor | None:
    """The mask of real sequences. A graph's batch has a fixed size, and ends in spare ones."""
    if num_examples is None:
        return None
    count = num_examples.value if isinstance(num_examples, Size) else num_examples
    return torch.arange(len(batch), device=batch.device) < count


def check_matrix(name: str, ids: Tensor) -> None:
    if ids.dim() != 2:
        raise InputError(f"{name} must be [batch, length], not {list(ids.shape)}")


def per_token(input_ids: Tensor, name: str, values: Tensor | None) -> Tensor:
    """Checks that `values` has an entry for each token. None, as for a mask, gives ones."""
    if values is None:
        return torch.ones_like(input_ids)
    if values.shape != input_ids.shape or values.device != input_ids.device:
        raise InputError(
            f"{name} is {list(values.shape)} on {values.device}, but input_ids is "
            f"{list(input_ids.shape)} on {input_ids.device}"
        )
    return values
