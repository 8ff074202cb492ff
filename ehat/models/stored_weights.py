"""Looks into a checkpoint for what transformers would use, and a supernet has no place for."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from ..errors import InputError
from ..files import PathLike
from ..types import RecordLike


def check_is_no_adapter(name: PathLike) -> None:
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} holds a PEFT adapter; merge it into its model, and save that")


def stored_tensors(name: PathLike, keys: Collection[str], hub: RecordLike) -> dict[str, Tensor]:
    """Those of the keys that the checkpoint has."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    for single in "model.safetensors", "pytorch_model.bin":
        files = [find(single)]
        if files == [None] and (index := find(f"{single}.index.json")):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            files = [find(shard) for shard in {shards[key] for key in keys if key in shards}]
        if files != [None]:
            return {key: x for file in files if file for key, x in _read(file, keys).items()}
    return {}


def _read(file: str, keys: Collection[str]) -> dict[str, Tensor]:
    if file.endswith(".bin"):
        weights = torch.load(file, map_location="cpu", weights_only=True)
        return {key: weights[key] for key in keys if key in weights}
    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in {*opened.keys()} & {*keys}}


def check_tied(stored: Mapping[str, Tensor], tied: Mapping[str, Tensor], name: PathLike) -> None:
    """transformers unties a stored output layer that differs, whatever the config says."""
    for key in stored.keys() & tied.keys():
        own = tied[key].detach().cpu()
        if stored[key].shape == own.shape and not torch.equal(stored[key].to(own.dtype), own):
            raise InputError(f"{name} stores a {key} of its own, but eHAT's output layers are tied")
