"""Writes several files into a folder that may also hold the user's.

The folder never holds files of two writes at once. A write is made beside them and committed by one
rename. Then the old files go, and the new ones come, `config.json` last, so that half of a model
never loads. After a crash, the next write or load finishes that.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .files import PathLike, flush_to_disk, writing

_DRAFT, _COMMITTED, _LOCK, _REPLACED = ".ehat-writing", ".ehat-written", ".ehat-lock", ".replaced"
_KEY_FILE = "config.json"


@contextmanager
def claimed(folder: Path, activity: str = "working") -> Iterator[None]:
    """Locks a folder for a run or a search, which write for a long time, or raises."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is {activity} in {folder}") from None
    with lock:
        yield


@contextmanager
def staged(folder: PathLike, replaceable: Callable[[Path], Collection[str]]) -> Iterator[Path]:
    """Yields a scratch folder for the new files. `replaceable` names the folder's files that they
    supersede, or raises. Any other file in their way is an error."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder):
        _move_in(folder)
        replaceable(folder)
        draft = folder / _DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            with writing(folder):
                yield draft
            old = replaceable(folder)  # again, since writing may have taken minutes
            check_not_in_the_way(folder / name for name in names_in(draft) if name not in old)
            (draft / _REPLACED).write_text(json.dumps(sorted(old)))
            for written in *draft.rglob("*"), draft:
                flush_to_disk(written)
            draft.rename(folder / _COMMITTED)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _move_in(folder)


def finish_writing(folder: PathLike) -> None:
    if Path(folder, _COMMITTED).is_dir():
        with _alone_in(Path(folder)):
            _move_in(Path(folder))


def names_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*") if not file.is_dir()]


def inside(folder: Path, name: str) -> Path:
    """The path of a stored name, which never leads out of the folder. Only an embedder's modules
    and a tokenizer's named templates lie a level down."""
    is_nested = re.fullmatch(r"(\d+_[A-Za-z]+|additional_chat_templates)/\w[^/]*", name)
    return folder / (name if is_nested else Path(name).name)


def check_not_in_the_way(paths: Iterable[Path]) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InputError(
            f"{min(taken)} is in the way, and is not from an earlier such command, so eHAT leaves "
            f"it alone; move it, or choose another --output_dir"
        )


def _move_in(folder: Path) -> None:
    if not (committed := folder / _COMMITTED).is_dir():
        return
    if (listed := committed / _REPLACED).exists():
        for name in sorted(json.loads(listed.read_bytes()), key=lambda name: name != _KEY_FILE):
            (file := inside(folder, name)).unlink(missing_ok=True)
            if file.parent != folder:
                with suppress(OSError):
                    file.parent.rmdir()
        listed.unlink()
    for name in sorted(names_in(committed), key=lambda name: name == _KEY_FILE):
        (folder / name).parent.mkdir(exist_ok=True)
        (committed / name).replace(folder / name)
    flush_to_disk(folder)
    shutil.rmtree(committed)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Waits for the folder's lock. Its file is removed, lest it be uploaded with a model."""
    path = folder / _LOCK
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            is_current = False
            with suppress(FileNotFoundError):
                is_current = os.path.samestat(path.stat(), os.fstat(file.fileno()))
            if is_current:
                try:
                    yield
                finally:
                    path.unlink()
                return
