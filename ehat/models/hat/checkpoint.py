"""HAT's checkpoints, read without fairseq and without running pickled code."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ...errors import InputError
from ...types import Record

_METERS = [f"fairseq.meters.{name}Meter" for name in ("Average", "Time", "Stopwatch")]
_CONSTANTS = (".version", "._float_tensor")


class _Inert:
    """Stands in for the meters that a training run pickles beside the weights."""


def read_hat_checkpoint(path: Path) -> tuple[Record, dict[str, Tensor]]:
    """The arguments that it was trained with, and its weights."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    try:
        stand_ins = [(_Inert, name) for name in _METERS]
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise almost any
        raise InputError(
            f"{path} is truncated, or pickles objects that a HAT checkpoint does not hold"
        ) from error
    if not isinstance(stored, dict) or not isinstance(stored.get("args"), argparse.Namespace):
        raise InputError(f"{path} is not a HAT checkpoint: it has no args")
    weights = stored.get("model")
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise InputError(f"{path} is not a HAT checkpoint: it has no model")
    for side in "encoder", "decoder":
        if f"{side}.embed_tokens.weight" not in weights:
            raise InputError(f"{path} lacks the weight {side}.embed_tokens.weight")
    weights = {name: x for name, x in weights.items() if not name.endswith(_CONSTANTS)}
    return dict(vars(stored["args"])), weights
