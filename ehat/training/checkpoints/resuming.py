"""Finds the checkpoint that a run continues from, and checks that it is the same run."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from ...data.examples import Dataset, fetch
from ...errors import InputError
from ...iteration import batched
from ...models.supernet import Supernet
from ...storage.files import read_ehat_json, read_settings
from ...storage.locations import HOME_KEY
from ...storage.model_files import SETTINGS_FILE, STATE_FILE, WEIGHTS_FILE
from ...storage.run_files import COMMITTED
from ...types import Record, RecordLike
from ..config import LAST, TrainingConfig
from .progress import Progress
from .run_folder import RunFolder

# These change neither the updates so far nor their scores, or are covered by another entry.
_MAY_CHANGE = {
    *("output_dir", "overwrite", "resume", "num_epochs", "max_steps", "early_stopping_patience"),
    *("eval_steps", "eval_random_subtransformers", "per_gpu_eval_batch_size", "logging_steps"),
    *("save_steps", "save_total_limit", "report_to"),
    *("cpu", "cuda_graphs", "mixed_precision", "fp16"),
    *("eval_epochs", "stop_min_lr", "device", "teacher", "finetune_epochs", "subnet_files"),
    *("finetune_subnets", "train_subtransformers_from_scratch"),
    *("data_dir", "train_file", "validation_file", "source_model", HOME_KEY),
}
_BATCH_FACTORS = {"ranks", "per_gpu_train_batch_size", "gradient_accumulation_steps"}
_FINGERPRINTED_EXAMPLES, _FINGERPRINTED_IMAGES = 20_000, 200


def fingerprint(data: Dataset, model: Supernet) -> str:
    """A data set's size and hash. Of a large one, only evenly spread examples are read."""
    digest, input_format = hashlib.blake2b(digest_size=6), model.input_format
    most = _FINGERPRINTED_IMAGES if input_format.is_bulky else _FINGERPRINTED_EXAMPLES
    for indices in batched(range(0, len(data), -(-len(data) // most)), 500):
        for example in fetch(data, indices):
            digest.update(repr(input_format.hashed(example, model.label_names)).encode())
    return f"{len(data)} examples, hash {digest.hexdigest()}"


def weights_fingerprint(model: torch.nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for parameter in model.parameters():
        digest.update(parameter.detach().flatten()[:4096].float().cpu().numpy().tobytes())
    return f"hash {digest.hexdigest()}"


def find_checkpoint(config: TrainingConfig) -> Path | None:
    """The folder to resume from. None if the run is new, or was stopped before its first save."""
    if config.resume is None:
        return None
    last = Path(config.output_dir, LAST)
    if config.resume == LAST:
        return last if (last / STATE_FILE).exists() or (last / WEIGHTS_FILE).exists() else None
    named = Path(config.resume)
    named = named / LAST if (named / LAST).is_dir() else named
    if not (named / STATE_FILE).exists():
        raise InputError(f"cannot resume from {config.resume}: it has no {STATE_FILE}")
    if named.resolve() == last.resolve():
        return last
    if named.resolve().is_relative_to(last.parent.resolve()):
        raise InputError(f"{named} is an older save of this run; continue it in a new output_dir")
    return named


def read_progress(checkpoint: Path, settings: RecordLike) -> Progress:
    try:
        progress = Progress(**read_settings(checkpoint / STATE_FILE))
    except TypeError as error:
        raise InputError(f"{checkpoint / STATE_FILE} is damaged: {error}") from None
    for key, usual in vars(Progress()).items():
        if not isinstance(getattr(progress, key), int | float if usual == 0 else dict):
            raise InputError(f"{checkpoint / STATE_FILE} is damaged: {key} has the wrong type")
    old, new = read_settings(checkpoint / SETTINGS_FILE), json.loads(json.dumps(settings))
    free = _MAY_CHANGE | {"update_size"} | (set() if progress.best else {"best_metrics"})
    if old.get("update_size") == new["update_size"]:
        free |= _BATCH_FACTORS
    if old.get("device") != new["device"]:
        free |= {"precision"}
    for key in "model_name_or_path", "tokenizer_name":  # which may have moved
        free |= {key} if Path(str(old.get(key))).name == Path(str(new.get(key))).name else set()
    check_unchanged(old, new, free, resumed=f"from {checkpoint}")
    return progress


def check_unchanged(old: RecordLike, new: RecordLike, free: Collection[str], resumed: str) -> None:
    differences = [
        f"{key} was {old[key]!r}, but is now {value!r}"
        for key, value in new.items()
        if key not in free and old.get(key, value) != value
    ]
    if differences:
        raise InputError(f"cannot resume {resumed}: {'; '.join(differences)}")


class SavedProgress(NamedTuple):
    step: int
    seconds: float
    settings: Record
    best_step: int


def finish_saving(run: Path) -> None:
    """Completes a save that a kill has cut short, if there is one."""
    if (run / COMMITTED).exists():
        (folder := RunFolder(run)).open()
        folder.close()


def progress_of(run: Path) -> SavedProgress:
    finish_saving(run)
    stored, settings = (read_ehat_json(run / LAST / name) for name in (STATE_FILE, SETTINGS_FILE))
    best_step = stored.get("best", {}).get("loss", {}).get("step", 0)
    return SavedProgress(stored.get("step", 0), stored.get("seconds", 0.0), settings, best_step)
