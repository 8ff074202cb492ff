"""The files of a run. Only the main rank uses this.

A save changes several folders at once. It is written beside them, committed by one rename, and
then moved into place, which needs no space and can be finished after a crash. Meanwhile each folder
always holds a model that loads.
"""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ...storage import run_files
from ...storage.files import PathLike, flush_to_disk, read_ehat_json, write_json, writing
from ...storage.folders import check_not_in_the_way, claimed, names_in
from ...storage.model_files import OPTIMIZER_FILE, STATE_FILE, WEIGHTS_FILE, files_of_checkpoint
from ...storage.run_files import COMMITTED, LOG_FILE, PREVIOUS, RESULTS_FILE, files_of_run
from ...types import Record, RecordLike

_DRAFT = ".saving"
ONLY_FOR_RESUMING = (STATE_FILE, OPTIMIZER_FILE)


class RunFolder:
    """A run's checkpoints, log and results on disk."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._log, self._held = self.path / LOG_FILE, ExitStack()

    def open(self) -> None:
        """Claims the folder, and finishes a save that a crash has cut short."""
        self._held.enter_context(claimed(self.path, "training"))
        shutil.rmtree(self.path / _DRAFT, ignore_errors=True)
        self._publish()

    def close(self) -> None:
        self._held.close()

    def start_anew(self, settings: RecordLike) -> None:
        """Sets an old run aside, until this one has a checkpoint to replace it with."""
        old = files_of_run(self.path)
        check_not_in_the_way({*files_of_run(self.path, settings)} - {*old})
        if run_files.holds_training(self.path):
            self._forget_previous()
            run_files.remove(old, self.path, to=self.path / PREVIOUS)

    def rewind(self, log_bytes: int) -> None:
        """Forgets what was logged after the checkpoint, since it will be logged again."""
        with self._log.open("ab") as file:
            file.truncate(min(log_bytes, file.tell()))

    def log(self, record: Record) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def logged(self) -> list[Record]:
        """The log's records, without the lines that are damaged."""
        records = []
        for line in self._log.read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict)]

    @property
    def log_bytes(self) -> int:
        return self._log.stat().st_size

    def save(
        self, write: Callable[[Path], None], bests: Sequence[str], step: int, keep: int
    ) -> None:
        """Saves what `write` puts in last/. The `bests` get its model, checkpoints/ all of it."""
        draft, last = self.path / _DRAFT, self.path / _DRAFT / "last"
        if not (self.path / "best" / WEIGHTS_FILE).exists():
            bests = list({*bests, "best"})
        try:
            last.mkdir(parents=True)
            with writing(last):
                write(last)
            for name in bests:
                left_out = shutil.ignore_patterns(*ONLY_FOR_RESUMING)
                shutil.copytree(last, draft / name, ignore=left_out, copy_function=_share)
            if keep:
                shutil.copytree(last, draft / "checkpoints" / f"step-{step}", copy_function=_share)
            for written in *draft.rglob("*"), draft, self._log:
                flush_to_disk(written)
            draft.rename(self.path / COMMITTED)
        except OSError as error:
            raise OSError(
                f"cannot save step {step} in {self.path}: {error}. Earlier checkpoints are whole"
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        flush_to_disk(self.path)
        self._publish()
        self._forget_previous()
        if keep:
            self._prune(keep)

    def write_results(self, results: Record) -> None:
        """Writes them, and keeps a comparison of subnets that was made with the same weights."""
        earlier = read_ehat_json(file := self.path / RESULTS_FILE)
        write_json(file, (earlier if earlier.get("steps") == results["steps"] else {}) | results)

    def _publish(self) -> None:
        if (committed := self.path / COMMITTED).exists():
            _move_into(committed, self.path)

    def _forget_previous(self) -> None:
        run_files.remove(files_of_run(self.path / PREVIOUS), self.path)

    def _prune(self, keep: int) -> None:
        for old in run_files.kept_checkpoints(self.path)[:-keep]:
            if {*(files := files_of_checkpoint(old))} == {old / name for name in names_in(old)}:
                shutil.rmtree(old.rename(self.path / _DRAFT))  # so that no half of one stays
            else:
                run_files.remove(files, self.path)


def _share(source: str, target: str) -> None:
    """Copies a file. Weights are never changed in place, so they are hard links where possible."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy(source, target)


def _move_into(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (target / entry.name).exists():
            _move_into(entry, target / entry.name)
        else:
            entry.replace(target / entry.name)
    flush_to_disk(target)
    source.rmdir()
