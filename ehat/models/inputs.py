"""A padded batch as a model with one stack takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError


class Inputs(NamedTuple):
    ids: Tensor  # beside `embeds`, any that are not padding
    mask: Tensor
    types: Tensor | None = None
    positions: Tensor | None = None
    embeds: Tensor | None = None


def checked_inputs(
    ids: Tensor | None,
    mask: Tensor | None,
    types: Tensor | None,
    positions: Tensor | None,
    embeds: Tensor | None,
    padding_id: int | None,
) -> Inputs:
    if ids is None and embeds is not None:
        if embeds.dim() != 3:
            raise InputError(f"inputs_embeds must be [batch, length, width], not {[*embeds.shape]}")
        device = embeds.device if mask is None else mask.device
        ids = torch.full(embeds.shape[:2], (padding_id or 0) + 1, device=device)
    elif ids is None or embeds is not None:
        raise InputError("give either input_ids or inputs_embeds")
    check_matrix("input_ids", ids)
    if types is not None:
        per_token(ids, "token_type_ids", types, 0)
    if positions is not None:
        is_shared = positions.shape in (ids.shape[1:], (1, ids.size(1)))
        positions = per_token(
            ids, "position_ids", positions.expand_as(ids) if is_shared else positions, 0
        )
        if mask is None and (positions.diff() != 1).any():
            raise InputError(
                "position_ids jump, which transformers may take for several texts in a row. Give "
                "each text its own row, or pass an attention_mask if they are one"
            )
    return Inputs(ids, per_token(ids, "attention_mask", mask, 1), types, positions, embeds)


def check_matrix(name: str, ids: Tensor) -> None:
    if ids.dim() != 2:
        raise InputError(f"{name} must be [batch, length], not {list(ids.shape)}")


def per_token(input_ids: Tensor, name: str, given: Tensor | None, default: int) -> Tensor:
    """A tensor with an entry for each token."""
    if given is None:
        return torch.full_like(input_ids, default)
    if given.shape != input_ids.shape or given.device != input_ids.device:
        raise InputError(
            f"{name} is {list(given.shape)} on {given.device}, but input_ids is "
            f"{list(input_ids.shape)} on {input_ids.device}"
        )
    return given
