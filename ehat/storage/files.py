"""Reads settings files, and writes files so that a crash leaves no half of one."""

import csv
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from ..errors import InputError
from ..types import Record, RecordLike

FORMAT_VERSION = 1
# eHAT's files get more room than a user's, since `write_json` may spread one out many times.
MAX_SETTINGS_BYTES, MAX_WRITTEN_BYTES = 2**20, 2**26
_WRITTEN_START = b'{\n  "format_version": '

PathLike = str | os.PathLike[str]


def check_version(version: object, source: PathLike) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has the format version {version!r}, but this eHAT reads {FORMAT_VERSION}"
        )


def read_settings(path: PathLike) -> Record:
    """The mapping in a JSON or YAML file. A file without a format version has the first one."""
    path = Path(path)
    is_json = path.suffix.lower() == ".json"
    try:
        with path.open("rb") as file:
            content = file.read(len(_WRITTEN_START))
            is_ehats = content == _WRITTEN_START and is_json
            limit = MAX_WRITTEN_BYTES if is_ehats else MAX_SETTINGS_BYTES
            content += file.read(limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit} bytes")
    try:
        settings = json.loads(content) if is_json else yaml.safe_load(content)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {error}") from error
    check_keys(settings, path)
    check_version(settings.pop("format_version", 1), path)
    return settings


def read_ehat_json(path: Path, mark: str = "format_version") -> Record:
    """What a JSON file holds, or nothing if it is absent, damaged or somebody else's."""
    if not path.is_file() or path.stat().st_size > MAX_WRITTEN_BYTES:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) and mark in content else {}


def check_keys(
    settings: object,
    source: PathLike,
    known: Collection[str] | None = None,
    required: Collection[str] = (),
) -> None:
    if not isinstance(settings, dict):
        kind = "nothing" if settings is None else f"a {type(settings).__name__}"
        raise InputError(f"{source} must hold keys with values, not {kind}")
    for key in settings:
        if known is not None and key not in known:
            raise InputError(f"{source} has the unknown key {key!r}; known: {', '.join(known)}")
    for key in required:
        if key not in settings:
            raise InputError(f"{source} lacks the key {key!r}")


def write_json(path: PathLike, content: Record) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    if len(text) >= MAX_WRITTEN_BYTES:
        raise InputError(f"{path} would be larger than the limit of {MAX_WRITTEN_BYTES} bytes")
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def write_records(path: PathLike, records: Iterable[RecordLike]) -> None:
    """Writes CSV or TSV where the name says so, and otherwise JSON lines."""
    separator = {".csv": ",", ".tsv": "\t"}.get(Path(path).suffix.lower())
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, delimiter=separator or ",")
        for number, record in enumerate(records):
            if separator is None:
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
                continue
            if number == 0:
                table.writerow(record.keys())
            table.writerow(map(_cell, record.values()))


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    is_risky = isinstance(value, str) and re.match(r"[=@\t\r]|[+-](?!\d+(\.\d+)?$)", value)
    return f"'{value}" if is_risky else value


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Adds the path to a failed write's error. Rust libraries name no file when a disk is full."""
    try:
        yield
    except Exception as error:
        is_unnamed = isinstance(error, OSError) and error.errno and not error.filename
        if not is_unnamed and not re.search(r"\(os error \d+\)", str(error)):
            raise
        if isinstance(error, InputError) or str(error).startswith("cannot "):
            raise
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path, which becomes the file that `path` names or links to once it is
    written. A pipe or a device is written directly."""
    path = Path(path)
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with writing(path):
            yield draft
        if path.exists():
            shutil.copymode(path, draft)
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, survive a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
