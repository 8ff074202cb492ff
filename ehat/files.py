"""Reads settings files, and writes files and folders so that a crash leaves no half of one."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from .errors import InputError

FORMAT_VERSION = 1
MAX_SETTINGS_BYTES = 2**20

PathLike = str | os.PathLike[str]


def check_version(version: Any, source: PathLike) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has the format version {version!r}, but this eHAT reads {FORMAT_VERSION}"
        )


def read_settings(
    path: PathLike, known: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Any]:
    """The mapping in a JSON or YAML file. A file without a format version has the first one."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_SETTINGS_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_SETTINGS_BYTES} bytes")
    is_json = path.suffix.lower() == ".json"
    try:
        settings = json.loads(content) if is_json else yaml.safe_load(content)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {error}") from error
    if not isinstance(settings, dict):
        found = "nothing" if settings is None else f"a {type(settings).__name__}"
        raise InputError(f"{path} must hold keys with values, not {found}")
    check_version(settings.pop("format_version", 1), path)
    for key in settings:
        if known is not None and key not in known:
            raise InputError(f"{path} has the unknown key {key!r}; known: {', '.join(known)}")
    for key in required:
        if key not in settings:
            raise InputError(f"{path} lacks the key {key!r}")
    return settings


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    path = Path(path)
    draft = path.with_name(f".{path.name}.partial")
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    draft.write_text(text + "\n", encoding="utf-8")
    _publish(draft, path)


@contextmanager
def staged(folder: PathLike) -> Iterator[Path]:
    """Yields a scratch folder, whose files replace those of `folder` once all are written."""
    folder = Path(folder)
    draft = folder / ".partial"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in sorted(draft.iterdir()):
            _publish(file, folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, path: Path) -> None:
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(path)
