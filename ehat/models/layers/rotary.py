"""Rotary positions: a config's frequencies, and the cosines and sines of a batch's tokens."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import InputError
from ...types import Config, RecordLike

SCALINGS = ("default", "linear", "llama3")
_BAND = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"


class Rotary(NamedTuple):
    """The settings of rotary position embeddings (RoPE; Su et al., 2021)."""

    head_size: int
    theta: float
    factor: float = 1.0  # by which the frequencies are slowed
    band: tuple[float, ...] = ()  # `_BAND`, if only the low ones are

    @classmethod
    def of(cls, config: Config, stated: RecordLike) -> "Rotary":
        kind, size = stated.get("rope_type", "default"), head_size(config)
        if kind not in SCALINGS:
            raise InputError(f"the model's rotary scaling is {kind!r}, not one of {SCALINGS}")
        if stated.get("partial_rotary_factor", 1) != 1 or size % 2:
            raise InputError("the model has a partial_rotary_factor or an odd head size")
        factor = 1.0 if kind == "default" else stated["factor"]
        band = tuple(stated[key] for key in _BAND) if kind == "llama3" else ()
        return cls(size, stated["rope_theta"], factor, band)

    def unscaled(self) -> Tensor:
        steps = torch.arange(0, self.head_size, 2, dtype=torch.float32, device="cpu")
        return 1.0 / self.theta ** (steps / self.head_size)

    def cos_sin(self, positions: Tensor) -> Tensor:
        angles = positions[..., None].float() * frequencies(self, positions.device)
        return torch.cat([angles.cos(), angles.sin()], -1)


@cache
def frequencies(rotary: Rotary, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        slowing = torch.ones_like(plain := rotary.unscaled())
        if rotary.band:  # Llama 3 slows each frequency by its own share, from 0 to 1
            length, low, high = rotary.band
            slowing = 1 - ((length / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
        return (slowing * plain / rotary.factor + (1 - slowing) * plain).to(device)


def head_size(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
