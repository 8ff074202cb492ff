"""Loads a model and its tokenizer for the commands, and says what is wrong with them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from ..errors import InputError
from ..process import quiet_transformers
from ..storage.folders import finish_writing
from ..storage.model_files import PROCESSOR_FILE, WEIGHTS_FILE
from ..types import Config, Tokenizer
from .checkpoints.adapters import merged
from .checkpoints.configs import read_config
from .checkpoints.hub import stored_files
from .checkpoints.pickled import find_pickled_weights
from .checkpoints.source_check import check_source
from .checkpoints.tokenizer_files import read_tokenizer
from .supernet import Supernet

_ORIGINAL_TOKENIZER, _ORIGINAL_VOCABULARY = "bert-base-uncased", 30522


def find_weights(name: str) -> Path:
    """The weights of a run or a model. A name that cannot be a path here is left to the hub."""
    path = Path(name)
    if not path.exists() and (len(path.parts) > 2 or (path.parent.name and path.parent.exists())):
        raise InputError(f"there is no run or model at {path}")
    finish_writing(path)
    if (path / "best" / WEIGHTS_FILE).exists():
        return path / "best"
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        if runs := ", ".join(str(best.parent) for best in sorted(path.glob("*/best"))):
            raise InputError(f"{path} holds no weights; its runs are {runs}")
        raise InputError(f"{path} holds no weights")
    return path


def load_model(
    kind: type[Supernet], name: str, pretrained: bool = True, **options: object
) -> tuple[Supernet, list[str]]:
    """The model in fp32, and the names of the head's weights that the checkpoint did not have."""
    with _loading(f"the model {name}"):
        if not pretrained:
            config = read_config(folder := merged(name), **options)
            kind = kind.class_for(config)
            kind.complete_config(config, folder, hub={})
            model = kind(config)
            model.source_files = stored_files(folder, [PROCESSOR_FILE] * kind.reads_images, hub={})
            return model, []
        check_source(merged(name), hub={}, is_embedder=kind.is_embedder)
        model, report = kind.from_pretrained(
            name,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    model.config.output_attentions = False  # no command gives any
    new = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    backbone = f"{model.base_model_prefix}." if model.base_model_prefix else ""
    if lost := [key for key in new if key.startswith(backbone) and "pooler" not in key]:
        raise InputError(
            f"{name} lacks {len(lost)} weights that its config needs, such as {lost[0]}"
        )
    if foreign := [key for key in report["unexpected_keys"] if _changes_a_layer(key, model)]:
        raise InputError(f"{name} stores {min(foreign)}, for which eHAT's layers have no place")
    return model, new


def _changes_a_layer(key: str, model: Supernet) -> bool:
    """Whether a stored tensor lies in a layer, as an adapter's or a quantiser's do. Other heads,
    and layers past the config's depth, are left out by transformers too."""
    inside = re.search(r"(?:^|\.)(?:layer|layers|h)\.(\d+)\.", key)
    return inside is not None and int(inside[1]) < len(model.blocks())


def stored_config(name: str) -> "Config | None":
    """A checkpoint's config, or None for weights that come without one."""
    if file := find_pickled_weights(name):
        if not (file.parent / "config.json").exists():
            return None
        name = str(file.parent)
    with _loading(f"the model {name}"):
        return read_config(merged(name))


def stored_dtype(name: str) -> torch.dtype:
    """The type of the stored weights where that has 16 bits, and else float32."""
    weights = find_weights(name)
    config = None if weights.suffix == ".pt" else stored_config(str(weights))
    dtype = getattr(config, "dtype", None)
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def load_tokenizer(name: str, config: Config) -> Tokenizer:
    vocabulary = config.vocab_size
    if file := find_pickled_weights(name):
        name = str(file.parent)
        if vocabulary == _ORIGINAL_VOCABULARY and not _has_tokenizer(file.parent):
            name = _ORIGINAL_TOKENIZER  # the original scripts do not save theirs
    with _loading(f"the tokenizer {name}"):
        folder = merged(name)
    if Path(folder).is_dir() and not _has_tokenizer(Path(folder)):
        raise InputError(f"{name} has no tokenizer files; name a tokenizer with --tokenizer_name")
    with _loading(f"the tokenizer {name}"):
        tokenizer = read_tokenizer(folder, config)
    if len(tokenizer) > vocabulary:
        raise InputError(
            f"the tokenizer {name} has {len(tokenizer)} tokens, but the model only {vocabulary}"
        )
    return tokenizer


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model"))


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with quiet_transformers():  # whose table of unused pretraining heads looks like an error
            yield
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise InputError(f"cannot load {what}: {error}") from error
