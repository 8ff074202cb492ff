"""The files of a run. Only the main rank uses this.

A save changes several folders at once. It is written beside them, committed by one rename, and
then moved into place, which needs no space and can be finished after a crash. Meanwhile each folder
always holds a model that loads.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError
from ..files import PathLike, flush_to_disk, read_settings, write_json

SETTINGS_FILE, SPACE_FILE, STATE_FILE = "run.json", "space.json", "training_state.json"
_DRAFT, _COMMITTED, _PREVIOUS = ".saving", ".saved", "replaced-run"
_VALUABLE = (
    "last",
    _COMMITTED,
    "best",
    "best-*",
    "checkpoints",
    "average",
    "subnets",
    "results.json",
)
# The last is TensorBoard's.
_OTHERS = ("metrics.jsonl", "random-subnets.*", "comparison.csv", "ehat")
ONLY_FOR_RESUMING = (STATE_FILE, "optimizer.safetensors")


def _find(path: Path, patterns: Sequence[str]) -> list[Path]:
    return [found for pattern in patterns for found in sorted(path.glob(pattern))]


def check_is_free(path: PathLike, is_resumed: bool = False) -> None:
    """Refuses a folder that holds trained weights or results. One that holds only a replaced run
    was killed before its first save, and may be resumed."""
    if taken := _find(Path(path), [*_VALUABLE, *[_PREVIOUS] * (not is_resumed)]):
        raise InputError(
            f"{path} already holds a run ({', '.join(found.name for found in taken)}); continue it "
            f"with --resume, choose another --output_dir, or pass --overwrite"
        )


@contextmanager
def claimed(folder: Path, activity: str = "working") -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is {activity} in {folder}") from None
    with lock:
        yield


def stored_settings(folder: Path) -> dict[str, Any]:
    """None are known of a model that eHAT did not train."""
    return read_settings(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}


def kept_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    kept = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
    return sorted(kept, key=lambda path: int(path.name[5:]))


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._log, self._held = self.path / "metrics.jsonl", ExitStack()

    def open(self) -> None:
        """Claims the folder, and finishes a save that a crash has cut short."""
        self._held.enter_context(claimed(self.path, "training"))
        shutil.rmtree(self.path / _DRAFT, ignore_errors=True)
        self._publish()

    def close(self) -> None:
        self._held.close()

    def start_anew(self) -> None:
        """Sets an old run aside, until this one has a checkpoint to replace it with."""
        if _find(self.path, _VALUABLE):
            shutil.rmtree(self.path / _PREVIOUS, ignore_errors=True)
            (self.path / _PREVIOUS).mkdir()
            for old in _find(self.path, [*_VALUABLE, *_OTHERS, SETTINGS_FILE, SPACE_FILE]):
                old.rename(self.path / _PREVIOUS / old.name)
        self._log.write_bytes(b"")

    def rewind(self, log_bytes: int) -> None:
        """Forgets what was logged after the checkpoint, since it will be logged again."""
        with self._log.open("ab") as file:
            file.truncate(min(log_bytes, file.tell()))

    def log(self, record: dict[str, Any]) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def logged(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._log.read_bytes().splitlines()]

    @property
    def log_bytes(self) -> int:
        return self._log.stat().st_size

    def save(
        self, write: Callable[[Path], None], bests: Sequence[str], step: int, keep: int
    ) -> None:
        """`write` fills last/. The `bests` get its model, and checkpoints/ all of it."""
        draft, last = self.path / _DRAFT, self.path / _DRAFT / "last"
        if not (self.path / "best").exists():
            bests = list({*bests, "best"})
        try:
            last.mkdir(parents=True)
            write(last)
            for name in bests:
                left_out = shutil.ignore_patterns(*ONLY_FOR_RESUMING)
                shutil.copytree(last, draft / name, ignore=left_out, copy_function=_share)
            if keep:
                shutil.copytree(last, draft / "checkpoints" / f"step-{step}", copy_function=_share)
            for written in *draft.rglob("*"), draft, self._log:
                flush_to_disk(written)
            draft.rename(self.path / _COMMITTED)
        except OSError as error:
            raise OSError(
                f"cannot save step {step} in {self.path}: {error}. Earlier checkpoints are whole"
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        flush_to_disk(self.path)
        self._publish()
        shutil.rmtree(self.path / _PREVIOUS, ignore_errors=True)
        if keep:
            self._prune(keep)

    def write_results(self, results: dict[str, Any]) -> None:
        """A comparison of subnets stays for as long as the weights that it was made with."""
        file = self.path / "results.json"
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        write_json(file, (earlier if earlier.get("steps") == results["steps"] else {}) | results)

    def _publish(self) -> None:
        if (committed := self.path / _COMMITTED).exists():
            _move_into(committed, self.path)

    def _prune(self, keep: int) -> None:
        for old in kept_checkpoints(self.path)[:-keep]:
            shutil.rmtree(old.rename(self.path / _DRAFT))  # so that no half of one stays behind


def _share(source: str, target: str) -> None:
    """Weights are never changed in place, so folders can share them where links exist."""
    try:
        os.link(source, target) if source.endswith(".safetensors") else shutil.copy(source, target)
    except OSError:
        shutil.copy(source, target)


def _move_into(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (target / entry.name).exists():
            _move_into(entry, target / entry.name)
        else:
            entry.replace(target / entry.name)
    flush_to_disk(target)
    source.rmdir()
