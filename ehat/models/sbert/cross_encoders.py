"""The files by which sentence-transformers' `CrossEncoder` serves a classifier of pairs."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ...errors import InputError
from ...storage.files import PathLike
from ...storage.model_files import LIMITS_FILE, MODULES_FILE, PROMPTS_FILE
from ...types import Record, RecordLike
from ..checkpoints.hub import stored_files, stored_json
from .module_files import input_settings, modalities, module_list, shared_settings

FILES = MODULES_FILE, LIMITS_FILE, PROMPTS_FILE
_TASK = {"transformer_task": "sequence-classification", "module_output_name": "scores"}


class PairInputs(NamedTuple):
    settings: Record  # of the library's Transformer module
    prompt: str | None


def read_files(name: PathLike, hub: RecordLike) -> dict[str, bytes]:
    """A `CrossEncoder`'s files. Any other checkpoint has none."""
    modules = module_list(name, hub)
    if not modules or stored_json(name, PROMPTS_FILE, hub).get("model_type") != "CrossEncoder":
        return {}
    if extra := [kind for kind, _ in modules[1:]]:
        raise InputError(f"the CrossEncoder {name} has {extra}, which eHAT does not support")
    shared_settings(name, hub, "activation_fn")
    input_settings(stored_json(name, LIMITS_FILE, hub), name, output="logits", task=_TASK)
    return stored_files(name, FILES, hub)


def files_for(uses_template: bool) -> dict[str, bytes]:
    """New files. Without them, the library reads a pair through any chat template that it finds."""
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    limits = _TASK | {"modality_config": modalities("logits", uses_template)}
    contents = [module], limits, {"model_type": "CrossEncoder"}
    return {file: _encoded(content) for file, content in zip(FILES, contents, strict=True)}


def length_limit(files: Mapping[str, bytes]) -> int | None:
    return json.loads(files.get(LIMITS_FILE, "{}")).get("max_seq_length")


def with_length_limit(files: Mapping[str, bytes], length: int) -> dict[str, bytes]:
    """The files with this limit. Where they state none, the tokenizer's counts."""
    if length_limit(files) in (None, length):
        return {**files}
    limits = json.loads(files[LIMITS_FILE]) | {"max_seq_length": length}
    return {**files, LIMITS_FILE: _encoded(limits)}


def pair_inputs(files: Mapping[str, bytes], prompt_name: str | None) -> PairInputs | None:
    """How the library prepares a pair, or None if it only hands it to the tokenizer."""
    limits, shared = (json.loads(files.get(file, "{}")) for file in (LIMITS_FILE, PROMPTS_FILE))
    prompts, name = shared.get("prompts") or {}, prompt_name or shared.get("default_prompt_name")
    if name and name not in prompts:
        raise InputError(f"the model has no prompt {name!r}; it has {list(prompts)}")
    prompt = prompts.get(name)
    is_plain = not input_settings(limits, "the model", output="logits", task=_TASK)
    if is_plain and not prompt and not limits.get("do_lower_case"):
        return None
    return PairInputs(_TASK | limits, prompt)


def _encoded(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
