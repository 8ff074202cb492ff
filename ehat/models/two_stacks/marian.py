"""Marian (Junczys-Dowmunt et al., 2018), the family of OPUS-MT: BART with sinusoids."""

from dataclasses import replace

import torch
from torch import Tensor

from . import bart


def _sinusoids(length: int, width: int) -> Tensor:
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    angles = torch.arange(length)[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()[:, : width // 2]], 1)


FAMILY = replace(
    bart.FAMILY,
    model_type="marian",
    stack={"layers": "layers"},
    classifier=None,
    first_position=0,
    sinusoids=_sinusoids,
    supported={**bart.FAMILY.supported, "share_encoder_decoder_embeddings": [True]},
)
