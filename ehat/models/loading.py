"""Loads a model and its tokenizer for the commands, and says what is wrong with them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.models.auto import AutoTokenizer

from ..compat.original_bert import find_pickled_weights
from ..errors import InputError
from ..types import Config, Tokenizer
from . import hat_config  # noqa: F401  (registers its config)
from .configs import read_config
from .stored_weights import check_is_no_adapter
from .supernet import Supernet

_ORIGINAL_TOKENIZER, _ORIGINAL_VOCABULARY = "bert-base-uncased", 30522


def load_model(
    kind: type[Supernet], name: str, pretrained: bool = True, **options: object
) -> tuple[Supernet, list[str]]:
    """The model in fp32, and the names of the head's weights that the checkpoint did not have."""
    with _loading(f"the model {name}"):
        if not pretrained:
            return kind(read_config(name, **options)), []
        model, report = kind.from_pretrained(
            name,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    model.config.output_attentions = False  # no command gives any
    new = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    body = f"{model.base_model_prefix}." if model.base_model_prefix else ""
    if lost := [key for key in new if key.startswith(body) and "pooler" not in key]:
        raise InputError(
            f"{name} lacks {len(lost)} weights that its config needs, such as {lost[0]}"
        )
    if foreign := [key for key in report["unexpected_keys"] if _changes_a_layer(key, model)]:
        raise InputError(f"{name} stores {min(foreign)}, for which eHAT's layers have no place")
    return model, new


def _changes_a_layer(key: str, model: Supernet) -> bool:
    """As an adapter's or a quantiser's tensors do. Other heads, and layers past the config's depth,
    are left out by transformers too."""
    inside = re.search(r"(?:^|\.)(?:layer|layers|h)\.(\d+)\.", key)
    return inside is not None and int(inside[1]) < len(model.blocks())


def stored_config(name: str) -> "Config | None":
    """None for weights that come without one."""
    check_is_no_adapter(name)
    if file := find_pickled_weights(name):
        if not (file.parent / "config.json").exists():
            return None
        name = str(file.parent)
    with _loading(f"the model {name}"):
        return read_config(name)


def load_tokenizer(name: str, config: Config) -> Tokenizer:
    vocabulary = config.vocab_size
    if file := find_pickled_weights(name):
        name = str(file.parent)
        if vocabulary == _ORIGINAL_VOCABULARY and not _has_tokenizer(file.parent):
            name = _ORIGINAL_TOKENIZER  # the original scripts do not save theirs
    if Path(name).is_dir() and not _has_tokenizer(Path(name)):
        raise InputError(f"{name} has no tokenizer files; name a tokenizer with --tokenizer_name")
    with _loading(f"the tokenizer {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, config=config)
    if len(tokenizer) > vocabulary:
        raise InputError(
            f"the tokenizer {name} has {len(tokenizer)} tokens, but the model only {vocabulary}"
        )
    return tokenizer


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model"))


@contextmanager
def _loading(what: str) -> Iterator[None]:
    # The library's table of unused pretraining heads looks like an error, and is none.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise InputError(f"cannot load {what}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
