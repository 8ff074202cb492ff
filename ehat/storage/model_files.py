"""Which files of a model's folder eHAT has written."""

import re
from pathlib import Path

from ..errors import InputError
from ..types import RecordLike
from .files import read_ehat_json, sha256_of, write_json
from .folders import check_not_in_the_way, inside, names_in

SETTINGS_FILE, SPACE_FILE, STATE_FILE = "run.json", "space.json", "training_state.json"
WEIGHTS_FILE, OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"
DESCRIPTION_FILES = (
    *("config.json", "generation_config.json"),
    *("modeling_hat.py", "modeling_lean.py", "modeling_subnet.py"),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("source.spm", "target.spm"),
    *("dict.source.txt", "dict.target.txt", "target_tokenizer.json"),
)
CHECKPOINT_FILES = (
    *(*DESCRIPTION_FILES, STATE_FILE, WEIGHTS_FILE, OPTIMIZER_FILE),
    *(*TOKENIZER_FILES, SPACE_FILE, SETTINGS_FILE),
)
MODULES_FILE, LIMITS_FILE = "modules.json", "sentence_bert_config.json"
# The library's first releases named that file by the family.
_NAMED_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
LIMITS_FILES = tuple(f"sentence_{family}_config.json" for family in _NAMED_FAMILIES)
PROCESSOR_FILE = "preprocessor_config.json"
SETFIT_FILES = "model_head.pkl", "config_setfit.json"
TEMPLATES_FOLDER = "additional_chat_templates"
EMBEDDER_KEY = "ehat_embedder"  # in a config
PROMPTS_FILE = "config_sentence_transformers.json"
_HASHES = "sha256"  # in an export's settings
ONNX_FILES = tuple(
    f"{name}.onnx{end}" for name in ("model", "encoder", "decoder") for end in ("", ".data")
)


def files_of_checkpoint(folder: Path) -> list[Path]:
    """The files that it lists, or else those of the usual names. Its settings come last."""
    settings = read_ehat_json(folder / SETTINGS_FILE)
    is_export = settings and "seed" not in settings
    listed = settings.get("files") or [*CHECKPOINT_FILES, *(ONNX_FILES if is_export else ())]
    names = sorted(listed, key=lambda name: (name == SETTINGS_FILE, name != "config.json"))
    return [file for name in names if (file := inside(folder, name)).is_file()]


def holds_an_embedder(folder: Path) -> bool:
    return bool(read_ehat_json(folder / "config.json", EMBEDDER_KEY))


def module_files(folder: Path) -> list[str]:
    """The files of sentence-transformers' format, where the folder has it."""
    if not (folder / MODULES_FILE).is_file():
        return []
    modules = re.compile(r"\d+_(Pooling|Dense|Normalize)/(config\.json|model\.safetensors)")
    names = (str(file.relative_to(folder)) for file in folder.glob("*_*/*"))
    return [MODULES_FILE, LIMITS_FILE, PROMPTS_FILE, *filter(modules.fullmatch, names)]


def save_settings(folder: Path, settings: RecordLike) -> None:
    """Writes `run.json`. It must come after a new model's other files, which it lists."""
    files = sorted({SETTINGS_FILE, *names_in(folder)})
    write_json(folder / SETTINGS_FILE, {**settings, "files": files})


def save_export_settings(folder: Path, settings: RecordLike) -> None:
    """Writes `run.json` with each file's hash, as users edit or fine-tune an export in place."""
    hashes = {name: sha256_of(folder / name) for name in names_in(folder)}
    save_settings(folder, {**settings, _HASHES: hashes})


def is_hashed(folder: Path) -> bool:
    return _HASHES in read_ehat_json(folder / SETTINGS_FILE)


def replaceable_model(folder: Path, overwrite: bool) -> list[str]:
    """The files of the model that eHAT has written there, if any. None may have changed since."""
    if not read_ehat_json(folder / "config.json", "ehat_format_version"):
        check_not_in_the_way(folder / name for name in ("config.json", WEIGHTS_FILE))
        return []
    if not overwrite:
        raise InputError(f"{folder} already holds a model; pass --overwrite to replace it")
    for name, written in read_ehat_json(folder / SETTINGS_FILE).get(_HASHES, {}).items():
        if (file := inside(folder, name)).is_file() and sha256_of(file) != written:
            raise InputError(
                f"{file} has changed since eHAT wrote it, so eHAT leaves {folder} alone; move or "
                f"delete that folder, or choose another --output_dir"
            )
    names = [str(file.relative_to(folder)) for file in files_of_checkpoint(folder)]
    return names + (module_files(folder) if holds_an_embedder(folder) else [])
