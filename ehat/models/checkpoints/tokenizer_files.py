"""Saves a tokenizer as its source's files, with only the keys edited that eHAT has changed.

transformers' own saving drops settings, and writes others in a way that its version 4 cannot read.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import tokenizers
from transformers.models.auto import AutoTokenizer

from ...storage.files import PathLike
from ...storage.model_files import TEMPLATES_FOLDER, TOKENIZER_FILES
from ...types import Config, Record, RecordLike, Tokenizer
from .hub import stored_files, stored_names

SETTINGS_FILES = _CONFIG, _SPECIALS = "tokenizer_config.json", "special_tokens_map.json"
_RULES = "tokenizer.json"
_EDITED = ("model_max_length", "pad_token", "padding_side", "model_input_names")
_EDITED_RULES = ("post_processor", "truncation", "padding")
_SOURCE = "_ehat_source"


class _Source(NamedTuple):
    files: Mapping[str, bytes]
    settings: Record  # as they were when it was loaded
    rules: Record


def tokenizer_names(name: PathLike, hub: RecordLike, others: Iterable[str] = ()) -> list[str]:
    known, folder = {*TOKENIZER_FILES, *others}, f"{TEMPLATES_FOLDER}/"
    return [file for file in stored_names(name, hub) if file in known or file.startswith(folder)]


def read_tokenizer(name: PathLike, config: Config) -> Tokenizer:
    tokenizer = AutoTokenizer.from_pretrained(name, config=config)
    files = stored_files(name, tokenizer_names(name, {}, tokenizer.vocab_files_names.values()), {})
    setattr(tokenizer, _SOURCE, _Source(files, _settings_of(tokenizer), _rules_of(tokenizer)))
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Saves it. One that `read_tokenizer` did not load may differ in any way, so saves itself."""
    changed: Record = {}
    if (source := getattr(tokenizer, _SOURCE, None)) is None:
        tokenizer.save_pretrained(folder)
        if not (folder / _CONFIG).exists():  # a translation model's dictionaries
            return
        changed |= {"legacy": tokenizer.legacy} if hasattr(tokenizer, "legacy") else {}
    else:
        for name, content in source.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        changed = _changes(source.settings, _settings_of(tokenizer))
        rules = _changes(source.rules, _rules_of(tokenizer))
        if tokenizer.is_fast and _RULES not in source.files:  # which some servers need
            tokenizer.backend_tokenizer.save(str(folder / _RULES))
        elif rules:
            _write(folder / _RULES, _read(folder / _RULES) | rules, indent=None)
        if "post_processor" in rules:
            changed |= _added_token_switches(_read(folder / _CONFIG), tokenizer)
    if "pad_token" in changed and (folder / _SPECIALS).exists():
        specials = _read(folder / _SPECIALS) | {"pad_token": changed["pad_token"]}
        _write(folder / _SPECIALS, {key: x for key, x in specials.items() if x is not None})
    _write(folder / _CONFIG, _for_version_4(_read(folder / _CONFIG) | changed, tokenizer))


def tokens_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that it adds before a text, and after it."""
    tokens = tokenizer("a", return_special_tokens_mask=True, verbose=False)
    ids, is_added = tokens["input_ids"], tokens["special_tokens_mask"]
    if all(is_added):  # it has nothing for that letter
        return ids[:1], ids[1:]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]


def _settings_of(tokenizer: Tokenizer) -> Record:
    return {key: getattr(tokenizer, key) for key in _EDITED}


def _rules_of(tokenizer: Tokenizer) -> Record:
    """Its rules as `tokenizer.json` states them, read through an empty tokenizer for speed."""
    if not tokenizer.is_fast:
        return {}
    backend, empty = tokenizer.backend_tokenizer, tokenizers.Tokenizer(tokenizers.models.BPE())
    empty.post_processor = backend.post_processor
    if backend.truncation:
        empty.enable_truncation(**backend.truncation)
    if backend.padding:
        empty.enable_padding(**backend.padding)
    stated = json.loads(empty.to_str())
    return {key: stated[key] for key in _EDITED_RULES}


def _changes(before: Record, now: Record) -> Record:
    return {key: value for key, value in now.items() if value != before[key]}


def _added_token_switches(settings: Record, tokenizer: Tokenizer) -> Record:
    """The keys by which a Llama's tokenizer adds tokens in version 4, whatever its rules say."""
    if not str(settings.get("tokenizer_class", type(tokenizer).__name__)).startswith("Llama"):
        return {}
    opening, closing = tokens_around(tokenizer)
    return {"add_bos_token": bool(opening), "add_eos_token": bool(closing)}


def _for_version_4(settings: Record, tokenizer: Tokenizer) -> Record:
    """Respells the settings that version 5 has saved. It reads the older spellings too."""
    if isinstance(settings.get("extra_special_tokens"), list):
        extra = settings.pop("extra_special_tokens")
        settings |= {"additional_special_tokens": extra} if extra else {}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", tokenizer.model_input_names)
    return _added_token_switches(settings, tokenizer) | settings


def _read(file: Path) -> Record:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _write(file: Path, content: Record, indent: int | None = 2) -> None:
    file.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")
