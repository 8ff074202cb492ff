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
from transformers import PreTrainedModel

from ...errors import InputError, notify
from ...storage.files import PathLike
from ...storage.model_files import PROMPTS_FILE
from ...types import Batch, RecordLike
from ..sbert.module_files import files_of_modules
from .config_file import CONFIG_FILE, save_config
from .configs import read_config
from .hub import stored_file, stored_files, stored_json
from .source_check import check_source
from .tokenizer_files import tokenizer_names

_CONFIG = "adapter_config.json"
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "FEATURE_EXTRACTION": "",
}
_Source = tuple[str, RecordLike]  # a name, and its keywords for the hub
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens")
_OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def merged(name: PathLike, hub: RecordLike | None = None) -> str:
    """The name itself, or for an adapter a folder that lasts as long as the process."""
    if (file := stored_file(name, _CONFIG, hub := hub or {})) is None:
        return str(name)
    stamps = tuple(part.stat().st_mtime_ns for part in sorted(Path(file).parent.glob("adapter_*")))
    return _merge(str(name), tuple(hub.items()), (file, stamps)).name


@cache
def _merge(
    name: str, keywords: tuple[tuple[str, object], ...], stamp: object
) -> TemporaryDirectory:
    """Merges the adapter into a new folder. The `stamp` only tells the cache of changed files."""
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
    if unmergeable := [key for key in _UNMERGEABLE if settings.get(key)]:
        raise InputError(f"the adapter {name} has {unmergeable[0]}, which no merged model can hold")
    adapter, parent = (name, hub), (base, base_hub)
    for source, source_hub in adapter, parent:
        check_source(source, source_hub, is_embedder=True)  # its task is checked once it is merged
    folder = Path((temporary := TemporaryDirectory(prefix="ehat-lora-")).name)
    with torch.random.fork_rng([]):  # since a later load finds it merged, and draws nothing
        model, weights = _with_adapter(adapter, parent, settings)
    model.save_pretrained(folder, state_dict=weights)
    save_config(model.config, folder, stored_files(base, [CONFIG_FILE], base_hub).get(CONFIG_FILE))
    _copy_first([adapter, parent], tokenizer_names, folder)
    _copy_first([adapter], lambda *_: ["generation_config.json"], folder)
    # An embedder's modules say nothing of a head that was put on it.
    is_cross_encoder = stored_json(base, PROMPTS_FILE, base_hub).get("model_type") == "CrossEncoder"
    inherits = is_cross_encoder or not _HEADS.get(settings.get("task_type"))
    _copy_first([adapter, parent] if inherits else [adapter], files_of_modules, folder)
    notify(f"merged the LoRA adapter {name} into {base}")
    return temporary


def _copy_first(
    sources: Sequence[_Source], listed: Callable[..., Sequence[str]], folder: Path
) -> None:
    """Copies the listed files of the first source that has any."""
    for name, hub in sources:
        paths = {file: path for file in listed(name, hub) if (path := stored_file(name, file, hub))}
        for file, path in paths.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / file)
        if paths:
            return


def _with_adapter(
    adapter: _Source, base: _Source, settings: RecordLike
) -> tuple[PreTrainedModel, Batch]:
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
    _make_room_for_added_tokens(model, stored)
    try:
        adapted = peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **hub)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"the adapter {name} does not fit {base[0]}: {error}") from error
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if odd := {key for key in needed ^ stored.keys() if "lora_" in key}:  # PEFT only warns
        raise InputError(f"the adapter {name} does not fit {base[0]}, as at {min(odd)}")
    model = _merged_model(adapted.eval(), name)
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    new -= {key.removeprefix("base_model.model.") for key in stored}
    return model, {key: weight for key, weight in model.state_dict().items() if key not in new}


def _make_room_for_added_tokens(model: PreTrainedModel, stored: Batch) -> None:
    """Resizes the token embedding, which an adapter that was trained with more tokens stores."""
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    for key, weight in stored.items():
        is_table = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
        if is_table and len(weight) != model.config.vocab_size:
            model.resize_token_embeddings(len(weight), mean_resizing=False)


@torch.no_grad()
def _merged_model(adapted: Any, name: str) -> PreTrainedModel:
    """The merged model, checked to answer as PEFT serves the adapter. A tied output layer gets a
    table of its own, unless the adapter changes both alike."""

    def answers(model: PreTrainedModel) -> torch.Tensor:
        ids = torch.arange(4, 12)[None] % model.config.vocab_size
        return model(input_ids=ids, return_dict=True)[0]

    expected, was_tied = answers(adapted), getattr(adapted.config, "tie_word_embeddings", False)
    if (output := adapted.get_output_embeddings()) is not None and was_tied:
        for layer in (x for x in output.modules() if isinstance(x, torch.nn.Linear)):
            layer.weight = torch.nn.Parameter(layer.weight.clone())
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"PEFT cannot merge the adapter {name}: {error}") from error
    if (output := model.get_output_embeddings()) is not None and was_tied:
        table = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = output.weight.equal(table)
        output.weight = table if model.config.tie_word_embeddings else output.weight
    if not (answers(model) - expected).abs().max() <= 1e-3 * expected.abs().max().clamp(min=1):
        raise InputError(f"the adapter {name} gives other answers once it is merged")
    return model
