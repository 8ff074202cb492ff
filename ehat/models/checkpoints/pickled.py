"""The original scripts' `pytorch_model.bin`, which may lack a config, and their subnets."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.bert import BertConfig

from ...errors import InputError, SubnetError
from ...spaces import Architecture, Subnet
from ...spaces.architecture import per_layer
from ...storage.files import PathLike
from ...types import Config, Record
from .configs import read_config

_HEAD_SIZE = 64  # of Google's BERTs; the weights do not show it


def find_pickled_weights(name: PathLike) -> Path | None:
    path = Path(name)
    if path.is_dir() and not any(path.glob("*.safetensors")):
        path /= "pytorch_model.bin"
    return path if path.is_file() and path.suffix in (".bin", ".pt") else None


def read_pickled_checkpoint(
    file: Path, config: Config | PathLike | None, keywords: Record
) -> tuple[dict[str, Tensor], Config, Record]:
    """The weights, the config, and the keywords that were not the config's."""
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise almost any
        raise InputError(
            f"{file} is damaged, or holds more than tensors; eHAT never runs pickled code"
        ) from error
    if not isinstance(stored, dict) or not all(map(torch.is_tensor, stored.values())):
        raise InputError(f"{file} is not a state dict of tensors")
    weights = {name.removeprefix("module."): x for name, x in stored.items()}  # DDP's prefix
    if isinstance(config, PreTrainedConfig):
        return weights, config, keywords
    if config or (file.parent / "config.json").exists():
        read, unused = read_config(config or file.parent, return_unused_kwargs=True, **keywords)
    else:
        sizes = _sizes_in(weights, file)
        read, unused = BertConfig.from_dict(sizes, return_unused_kwargs=True, **keywords)
    return weights, read, unused


def _sizes_in(weights: dict[str, Tensor], file: Path) -> dict[str, int]:
    try:
        tokens, positions, types = (
            weights[f"bert.embeddings.{kind}_embeddings.weight"]
            for kind in ("word", "position", "token_type")
        )
        ffn_size = len(weights["bert.encoder.layer.0.intermediate.dense.weight"])
    except KeyError as error:
        raise InputError(f"{file} has no config.json beside it, and no weight {error}") from None
    vocab_size, hidden = tokens.shape
    if hidden % _HEAD_SIZE:
        raise InputError(f"{file} needs a config.json beside it, to tell its number of heads")
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": sum(name.endswith("self.query.weight") for name in weights),
        "num_attention_heads": hidden // _HEAD_SIZE,
        "intermediate_size": ffn_size,
        "max_position_embeddings": len(positions),
        "type_vocab_size": len(types),
        "num_labels": len(weights.get("classifier.weight", range(2))),
    }


def as_subnet(config: Any) -> Architecture:
    """A subnet, or the one that a config object of the original scripts has sampled."""
    if isinstance(config, Architecture):
        return config
    try:
        hidden, depth = config.sample_hidden_size, config.sample_num_hidden_layers
        lists = config.sample_num_attention_heads, config.sample_intermediate_size
    except AttributeError as error:
        raise SubnetError(f"expected a Subnet or a config with sample_* sizes: {error}") from None
    heads, ffn_sizes = ([v] * depth if isinstance(v, int) else v[:depth] for v in lists)
    return Subnet(hidden, per_layer("sample_num_attention_heads", heads, depth), ffn_sizes)
