"""A PEFT LoRA folder as the plain checkpoint that it stands for."""

import shutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ..errors import InputError, notify
from ..files import PathLike
from ..types import RecordLike
from .configs import read_config
from .model_files import PROMPTS_FILE, TOKENIZER_FILES
from .module_files import files_of_modules
from .stored_weights import stored_file, stored_json

_CONFIG = "adapter_config.json"
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "FEATURE_EXTRACTION": "",
}
_Source = tuple[str, RecordLike]  # a name, and its keywords for the hub
_OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def merged(name: PathLike, hub: RecordLike | None = None) -> str:
    """The name itself, or for an adapter a folder that lasts as long as the process."""
    if (file := stored_file(name, _CONFIG, hub := hub or {})) is None:
        return str(name)
    stamps = tuple(own.stat().st_mtime_ns for own in sorted(Path(file).parent.glob("adapter_*")))
    return _merge(str(name), tuple(hub.items()), (file, stamps)).name


@cache
def _merge(name: str, keywords: tuple[tuple[str, Any], ...], version: object) -> TemporaryDirectory:
    settings = stored_json(name, _CONFIG, hub := dict(keywords))
    base, kind = settings.get("base_model_name_or_path"), settings.get("peft_type")
    if kind != "LORA" or not base:
        raise InputError(
            f"{name} holds a PEFT adapter of the type {kind} for the model {base}, but eHAT merges "
            f"only a LORA that names its base_model_name_or_path"
        )
    if stored_file(name, "model.safetensors", hub):
        raise InputError(f"{name} holds a model and a PEFT adapter too; give each its own folder")
    if not find_spec("peft"):
        raise InputError(f"{name} holds a LoRA adapter, which needs: pip install peft")
    base_hub = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    base_hub |= {"revision": settings["revision"]} if settings.get("revision") else {}
    folder = TemporaryDirectory(prefix="ehat-lora-")
    with torch.random.fork_rng([]):  # since a later load finds it merged, and draws nothing
        model, weights = _with_adapter((name, hub), (base, base_hub), settings)
    model.save_pretrained(folder.name, state_dict=weights)
    own, inherited = (name, hub), (base, base_hub)
    _copy_first([own, inherited], lambda *_: TOKENIZER_FILES, Path(folder.name))
    # An embedder's modules say nothing of a head that was put on it.
    is_cross_encoder = stored_json(base, PROMPTS_FILE, base_hub).get("model_type") == "CrossEncoder"
    inherits = is_cross_encoder or not _HEADS.get(settings.get("task_type"))
    _copy_first([own, *[inherited] * inherits], files_of_modules, Path(folder.name))
    notify(f"merged the LoRA adapter {name} into {base}")
    return folder


def _copy_first(
    sources: Sequence[_Source], listed: Callable[..., Sequence[str]], folder: Path
) -> None:
    """The listed files of the first source that has any."""
    for name, hub in sources:
        found = {file: path for file in listed(name, hub) if (path := stored_file(name, file, hub))}
        for file, path in found.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / file)
        if found:
            return


def _with_adapter(
    adapter: _Source, base: _Source, settings: RecordLike
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model, and its weights without those that neither checkpoint has."""
    import peft

    name, hub = adapter
    stored = peft.load_peft_weights(name, "cpu", **hub)
    described, where = adapter if stored_file(name, "config.json", hub) else base
    config = read_config(described, **where)
    for key, weight in stored.items():
        if key.endswith(_OUTPUT_LAYERS) and len(weight) != config.num_labels:
            config.num_labels = len(weight)
    if settings.get("task_type") in _HEADS:
        loader = f"AutoModel{_HEADS[settings['task_type']]}"
    else:
        named = (settings.get("auto_mapping") or {}).get("base_model_class")
        loader = named or next(iter(config.architectures or ()), "AutoModel")
    if not hasattr(transformers, loader):
        raise InputError(f"the adapter {name} is for a {loader}, which transformers lacks")
    model, report = getattr(transformers, loader).from_pretrained(
        base[0],
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **base[1],
    )
    try:
        adapted = peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **hub)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"the adapter {name} does not fit {base[0]}: {error}") from error
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if odd := {key for key in needed ^ stored.keys() if "lora_" in key}:  # PEFT only warns
        raise InputError(f"the adapter {name} does not fit {base[0]}, as at {min(odd)}")
    model = adapted.merge_and_unload(safe_merge=True)
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    new -= {key.removeprefix("base_model.model.") for key in stored}
    return model, {key: weight for key, weight in model.state_dict().items() if key not in new}
