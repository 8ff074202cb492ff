"""Saves a config as its source's `config.json`, with only the keys edited that have changed.

transformers respells keys as it loads them. Its version 4, TEI and vLLM would ignore the new
spellings, and silently take their defaults.
"""

import copy
import json
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError

from ...types import Config, Record

CONFIG_FILE = "config.json"


def save_config(config: Config, folder: Path, source: bytes | None) -> None:
    config.save_pretrained(folder)
    wanted = json.loads((file := folder / CONFIG_FILE).read_bytes())
    stated = json.loads(source) if source else {}
    is_related = stated.get("model_type") == wanted["model_type"]
    content = _edited(stated, wanted, type(config)) if is_related else wanted
    content |= _older_rotary_keys(content.get("rope_parameters"), wanted["model_type"])
    if not getattr(config, "scale_decoder_outputs", True):  # as version 4 knows a later T5
        content["tie_word_embeddings"] = False
    content |= {"torch_dtype": content.get("dtype")} if "torch_dtype" in content else {}
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _edited(stated: Record, wanted: Record, kind: type[Config]) -> Record:
    """The `stated` config, changed just enough that transformers reads it as `wanted`."""

    def as_read(content: Record) -> Record:
        try:
            return json.loads(kind.from_dict(copy.deepcopy(content)).to_json_string())
        except (ValueError, StrictDataclassError):
            return {}

    before, goal = as_read(stated), as_read(wanted)
    edited = {key: value for key, value in wanted.items() if value != before.get(key)}
    for key, value in stated.items():
        if key in before:
            is_still_true = key in wanted and key not in edited
        else:  # another spelling, or a default
            is_still_true = key not in wanted and as_read(wanted | {key: value}) == goal
        if is_still_true and not key.startswith("_") and key != "attn_implementation":
            edited[key] = value
    if "dtype" in wanted:
        edited["dtype"] = wanted["dtype"]
    # A value that the source left to be derived may no longer follow from the others.
    read = as_read(edited)
    return edited | {key: value for key, value in wanted.items() if read.get(key) != goal.get(key)}


def _older_rotary_keys(parameters: Record | None, model_type: str) -> Record:
    if not parameters:
        return {}
    if model_type == "gemma3_text":
        local = {"rope_local_base_freq": parameters["sliding_attention"]["rope_theta"]}
        return _older_rotary_keys(parameters["full_attention"], "") | local
    if "full_attention" in parameters:  # ModernBERT's
        names = {"global_rope_theta": "full_attention", "local_rope_theta": "sliding_attention"}
        return {key: parameters[x]["rope_theta"] for key, x in names.items() if parameters.get(x)}
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    is_scaled = scaling.get("rope_type", "default") != "default"
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if is_scaled else None}
