"""The paths in a run's or a search's settings, which must follow it to another place."""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path

from ..errors import notify
from ..types import Record, RecordLike
from .model_files import SETTINGS_FILE

HOME_KEY = "written_in"
_DATA_KEYS = ("data_dir", "train_file", "validation_file")
# These may instead be the name of a model on the hub, or of a space.
_MODEL_KEYS = ("model_name_or_path", "tokenizer_name", "teacher", "source_model")
_SPACE_KEYS = ("subnet_files", "space")
_NEARBY_FOLDERS = 3


def anchored(settings: RecordLike) -> Record:
    """The settings with absolute paths, so that they hold in any working folder."""

    def absolute(key: str, path: str) -> str:
        return os.path.abspath(path) if key in _DATA_KEYS or os.path.lexists(path) else path  # noqa: PTH100

    return _with_paths(settings, absolute)


def relocated(settings: RecordLike, folder: Path) -> Record:
    """The settings, with the paths that hold now that they lie in `folder`. A copy that lies to the
    run as the original did comes first, then the original, then a file of that name nearby."""
    home, old_home = _run_around(folder.resolve()), settings.get(HOME_KEY)

    def find(key: str, path: str) -> str:
        if not (old := Path(path)).is_absolute() or old_home == str(home):
            return path
        moved = [Path(os.path.normpath(home / os.path.relpath(old, old_home)))] if old_home else []
        if present := next(filter(_is_there, [*moved, old]), None):
            if present != old and os.path.lexists(old) and _differ(present, old):
                notify(f"warning: {present} stands in for {old}, which differs from it")
            return str(present)
        near = (home, *home.parents[:_NEARBY_FOLDERS]) if key in _DATA_KEYS else ()
        ends = (Path(*old.parts[start:]) for start in range(1, len(old.parts)))
        if present := next(filter(_is_there, (root / end for end in ends for root in near)), None):
            notify(f"{old} is gone, so {present} stands in for it")
        return str(present or old)

    return _with_paths(settings, find)


def _run_around(folder: Path) -> Path:
    """The run that a folder belongs to, since a checkpoint holds a copy of its run's settings."""
    if folder.parent.name == "checkpoints" and folder.name.startswith("step-"):
        return folder.parents[1]
    is_checkpoint = (folder / "config.json").exists() and (folder / SETTINGS_FILE).exists()
    return folder.parent if is_checkpoint else folder


def _is_there(path: Path) -> bool:
    """Whether it exists. A translation's files are named by what precedes their language."""
    try:
        return path.exists() or any(x.stem == path.name for x in path.parent.iterdir())
    except OSError:  # another user's folder may be closed
        return False


def _differ(first: Path, second: Path) -> bool:
    if first.is_dir() and second.is_dir():
        return bool(filecmp.dircmp(first, second).diff_files)
    return not filecmp.cmp(first, second)


def _with_paths(settings: RecordLike, change: Callable[[str, str], str]) -> Record:
    def changed(key: str, value: object) -> object:
        if isinstance(value, list | tuple):
            return [changed(key, item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        is_sharded = key == "data_dir" and not os.path.lexists(value)
        return ":".join(change(key, part) for part in (value.split(":") if is_sharded else [value]))

    keys = settings.keys() & {*_DATA_KEYS, *_MODEL_KEYS, *_SPACE_KEYS}
    return {**settings, **{key: changed(key, settings[key]) for key in keys}}
