"""The mean of several checkpoints of one model."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ...errors import InputError
from ...models.families import DECODERS
from ...models.heads.translation import SupernetForTranslation
from ...models.sbert.module_files import add_modules
from ...models.supernet import CHANNELS_KEY, ROTATION_KEY
from ...storage import model_files
from ...storage.files import FORMAT_VERSION, read_ehat_json
from ...storage.folders import staged
from ...storage.model_files import CHECKPOINT_FILES, EMBEDDER_KEY, SETTINGS_FILE, WEIGHTS_FILE
from .run_folder import ONLY_FOR_RESUMING
from .snapshot import read_tensors


def average_checkpoints(paths: Sequence[Path], output: Path, overwrite: bool) -> None:
    """Writes a model with their mean weights. All its other files come from the last of them."""
    totals = {name: weight.double() for name, weight in _weights(paths[0]).items()}
    shapes = {name: total.shape for name, total in totals.items()}
    for path in paths[1:]:
        weights = _weights(path)
        if _classes(path) != _classes(paths[0]):
            raise InputError(
                f"{path} has other classes, or another order of them or of its channels, "
                f"than {paths[0]}"
            )
        if {name: weight.shape for name, weight in weights.items()} != shapes:
            raise InputError(f"{path} has weights of other names or shapes than {paths[0]}")
        for name, weight in weights.items():
            totals[name] += weight
    with staged(output, partial(model_files.replaceable_model, overwrite=overwrite)) as draft:
        if paths[-1].is_file():
            SupernetForTranslation.from_hat_checkpoint(paths[-1]).config.save_pretrained(draft)
        for name in {*CHECKPOINT_FILES} - {WEIGHTS_FILE, *ONLY_FOR_RESUMING}:
            if (file := paths[-1] / name).is_file():
                shutil.copy(file, draft)
        means = {name: (total / len(paths)).float() for name, total in totals.items()}
        save_file(means, draft / WEIGHTS_FILE, {"format": "pt"})
        config = read_ehat_json(draft / "config.json", "model_type")
        marked = {"ehat_format_version": FORMAT_VERSION} | config  # so that it may be replaced
        if config.get("model_type") in DECODERS and "ehat_format_version" not in config:
            marked["ehat_reads_end_token"] = False
        (draft / "config.json").write_text(json.dumps(marked, indent=2), encoding="utf-8")
        if EMBEDDER_KEY in config:
            add_modules(draft)
        if settings := read_ehat_json(draft / SETTINGS_FILE):
            model_files.save_settings(draft, settings)


def _classes(path: Path) -> object:
    config = read_ehat_json(path / "config.json", "model_type")
    return config.get("id2label"), config.get(CHANNELS_KEY), config.get(ROTATION_KEY)


def _weights(path: Path) -> dict[str, Tensor]:
    if path.is_file():
        return dict(SupernetForTranslation.from_hat_checkpoint(path).state_dict())
    return read_tensors(path / WEIGHTS_FILE)
