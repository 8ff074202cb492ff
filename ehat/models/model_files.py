"""Which files of a model's folder eHAT has written."""

from pathlib import Path

from ..errors import InputError
from ..files import read_own, write_json
from ..folders import check_not_in_the_way
from ..types import RecordLike

SETTINGS_FILE, SPACE_FILE, STATE_FILE = "run.json", "space.json", "training_state.json"
WEIGHTS_FILE, OPTIMIZER_FILE = "model.safetensors", "optimizer.safetensors"
DESCRIPTION_FILES = (
    *("config.json", "generation_config.json"),
    *("modeling_hat.py", "modeling_subnet.py"),
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("dict.source.txt", "dict.target.txt", "target_tokenizer.json"),
)
CHECKPOINT_FILES = (
    *(*DESCRIPTION_FILES, STATE_FILE, WEIGHTS_FILE, OPTIMIZER_FILE),
    *(*_TOKENIZER_FILES, SPACE_FILE, SETTINGS_FILE),
)
ONNX_FILES = tuple(
    f"{name}.onnx{end}" for name in ("model", "encoder", "decoder") for end in ("", ".data")
)


def files_of_checkpoint(folder: Path) -> list[Path]:
    """Those that it lists, or else those of the usual names. Its settings come last."""
    settings = read_own(folder / SETTINGS_FILE)
    is_export = settings and "seed" not in settings
    listed = settings.get("files") or [*CHECKPOINT_FILES, *(ONNX_FILES if is_export else ())]
    names = sorted(listed, key=lambda name: (name == SETTINGS_FILE, name != "config.json"))
    return [file for name in names if (file := folder / Path(name).name).is_file()]


def save_settings(folder: Path, settings: RecordLike) -> None:
    """After a new model's other files, which it lists."""
    files = sorted({SETTINGS_FILE, *(file.name for file in folder.iterdir())})
    write_json(folder / SETTINGS_FILE, {**settings, "files": files})


def replaceable_model(folder: Path, overwrite: bool) -> list[str]:
    """The files of the model that eHAT has written there, if any."""
    if not read_own(folder / "config.json", "ehat_format_version"):
        check_not_in_the_way(folder / name for name in ("config.json", WEIGHTS_FILE))
        return []
    if not overwrite:
        raise InputError(f"{folder} already holds a model; pass --overwrite to replace it")
    return [file.name for file in files_of_checkpoint(folder)]
