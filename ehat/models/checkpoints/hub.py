"""Looks into a checkpoint for what transformers would use, and a supernet has no place for."""

import json
import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from ...errors import InputError
from ...storage.files import PathLike
from ...types import RecordLike


def stored_file(name: PathLike, file: str, hub: RecordLike) -> str | None:
    """A file of a folder or of a model on the hub, if there is one."""
    if Path(name).exists():
        path = Path(name, hub.get("subfolder") or "", file)
        return str(path) if path.is_file() else None
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def stored_names(name: PathLike, hub: RecordLike) -> list[str]:
    """The names of a model's files, one folder deep. Offline, those that have been fetched."""
    inner = hub.get("subfolder") or ""
    if not Path(name).exists():
        with suppress(Exception):  # its client has no common class for being unreachable
            names = list_repo_files(str(name), revision=hub.get("revision"), token=hub.get("token"))
            return [posixpath.relpath(x, inner or ".") for x in names if x.startswith(inner)]
        known = (stored_file(name, file, hub) for file in ("config.json", "adapter_config.json"))
        if (cached := next(filter(None, known), None)) is None:
            return []
        name, inner = Path(cached).parent, ""
    folder = Path(name, inner)
    files = (file for depth in ("*", "*/*") for file in folder.glob(depth) if file.is_file())
    return sorted(file.relative_to(folder).as_posix() for file in files)


def stored_files(name: PathLike, files: Collection[str], hub: RecordLike) -> dict[str, bytes]:
    """The contents of those of the files that the checkpoint has."""
    paths = ((file, stored_file(name, file, hub)) for file in files)
    return {file: Path(path).read_bytes() for file, path in paths if path}


def stored_json(name: PathLike, file: str, hub: RecordLike, kind: type = dict) -> Any:
    """The content of a JSON file, which is empty if there is no such file."""
    if (path := stored_file(name, file, hub)) is None:
        return kind()
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {file} of {name} is not valid JSON: {error}") from None
    if not isinstance(content, kind):
        raise InputError(f"the {file} of {name} must hold a {kind.__name__}")
    return content


def stored_tensors(
    name: PathLike, keys: Collection[str], hub: RecordLike, inside: str = ""
) -> dict[str, Tensor]:
    """The tensors of those keys that the checkpoint, or its folder `inside`, has."""

    def find(file: str) -> str | None:
        return stored_file(name, posixpath.join(inside, file), hub)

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
    """Refuses an output layer that differs: transformers would untie it, whatever the config."""
    for key in stored.keys() & tied.keys():
        ours = tied[key].detach().cpu()
        if stored[key].shape == ours.shape and not torch.equal(stored[key].to(ours.dtype), ours):
            raise InputError(f"{name} stores a {key} of its own, but eHAT's output layers are tied")
