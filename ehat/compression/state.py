"""compress.json: what has been settled in a folder, and how much of the budget that took."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, say
from ..spaces import Architecture
from ..spaces.subnet_files import parse_subnet
from ..storage.files import read_ehat_json, read_settings, write_json
from ..storage.folders import check_not_in_the_way, inside
from ..storage.run_files import files_of_run, holds_training, remove
from ..training.checkpoints.resuming import finish_saving
from ..types import Record

STATE_FILE, ORDER_FILE, RUN, LEARNED = "compress.json", "order.safetensors", "run", "learned"
REPLACED = "replaced-compression"


@dataclass
class TargetRun:
    """The training of one target."""

    folder: str
    shape: Record  # of the source
    any_shape: bool
    is_trained: bool = False
    is_supernet: bool = False  # the folder holds the whole source, and not only this shape
    # Of the training in hand: a batch's rows, the passes, and the steps and seconds before it.
    phase: Record = field(default_factory=dict)

    @property
    def subnet(self) -> Architecture:
        return parse_subnet(self.shape, STATE_FILE)


def check_is_free(folder: Path, export: str, inputs: Iterable[object]) -> None:
    runs = read_ehat_json(folder / STATE_FILE, "inputs").get("folders", ())
    replaced = [inside(folder, name) for name in (RUN, LEARNED, export, *runs)]
    for path in (Path(name).resolve() for name in inputs if isinstance(name, str | Path)):
        if path.exists() and any(path.is_relative_to(run.resolve()) for run in replaced):
            raise InputError(f"{path} would be replaced; choose another --output_dir")
    if not read_ehat_json(folder / STATE_FILE, "inputs") and not (folder / REPLACED).exists():
        check_not_in_the_way(folder / name for name in (STATE_FILE, ORDER_FILE, RUN, LEARNED))


class CompressionState:
    """A folder's runs, inputs and clock. Time that a kill has cost is not counted, since its work
    is lost too."""

    def __init__(self, folder: Path, minutes: float, started: float, overwrite: bool) -> None:
        self.folder, self.minutes = folder, minutes
        self._file, self._replaced = folder / STATE_FILE, folder / REPLACED
        if overwrite or _read(self._file, minutes).get("is_clearing"):
            self._set_aside()
        self._stored = _read(self._file, minutes)
        self.runs = {name: TargetRun(**run) for name, run in self._stored["runs"].items()}
        self._started = started - self._stored.get("seconds", 0)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """A compression that was set aside goes once its successor has a result. If that is refused
        before it has trained, the old one comes back."""
        try:
            yield
        except InputError:
            self.keep(seconds=0)
            if (self._replaced / STATE_FILE).exists() and not holds_training(self.folder / RUN):
                remove(_files_in(self.folder), self.folder)
                remove(_files_in(self._replaced), self._replaced, to=self.folder)
                self._forget_replaced()
            raise
        self.keep(seconds=0)  # the next target has a clock of its own
        self._forget_replaced()

    def _set_aside(self) -> None:
        """Exports and reports stay until their targets replace them. Where an earlier attempt has
        left a compression aside, that is the one worth keeping."""
        if not self._file.exists():
            return
        is_attempt = (self._replaced / STATE_FILE).exists()
        write_json(self._file, read_settings(self._file) | {"is_clearing": True})
        remove(_files_in(self.folder), self.folder, to=None if is_attempt else self._replaced)
        stored = read_settings(self._replaced / STATE_FILE)
        write_json(self._replaced / STATE_FILE, stored | {"is_clearing": False})

    def _forget_replaced(self) -> None:
        remove(_files_in(self._replaced), self.folder)
        if self._replaced.is_dir() and not any(self._replaced.iterdir()):
            self._replaced.rmdir()

    def claimed(self, name: str) -> Path:
        """Claims a name, for a profile or targets, since a user's own file may well have it."""
        if name not in (claimed := self.get("profiles") or []):
            check_not_in_the_way([self.folder / name])
            self.keep(profiles=[*claimed, name])
        return self.folder / name

    def new_run(self, target: str, subnet: Architecture, any_shape: bool) -> TargetRun:
        """The first is called run, and the others after their targets."""
        name = f"{RUN}-{target}" if self.runs else RUN
        if holds_training(self.folder / name):
            check_not_in_the_way([self.folder / name])
        self.runs[target] = TargetRun(name, subnet.to_dict(), any_shape)
        self.keep(folders=[*(self.get("folders") or []), name])
        return self.runs[target]

    @property
    def budget(self) -> float:
        """The seconds that this command adds to those that the folder has had."""
        return 60 * max(self.minutes - (self.get("minutes") or 0), 0)

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def get(self, key: str) -> Any:
        return self._stored.get(key)

    def keep(self, **settled: object) -> None:
        runs = {name: asdict(run) for name, run in self.runs.items()}
        self._stored |= {"seconds": self.spent, "runs": runs} | settled
        write_json(self._file, self._stored)

    @property
    def has_work(self) -> bool:
        return any((self.folder / name).exists() for name in (ORDER_FILE, LEARNED, RUN))

    def check_same(self, **inputs: object) -> None:
        """Until something has been learned from them, they may change."""
        old = self._stored["inputs"]
        other = [key for key, value in inputs.items() if old.get(key, value) != value]
        if other and self.has_work:
            raise self.differs_in(" and ".join(other))
        self.keep(inputs=old | inputs)

    def differs_in(self, what: str) -> InputError:
        return InputError(
            f"{self.folder} holds a compression that differs in {what}; choose another "
            f"--output_dir, or pass --overwrite"
        )

    def announce(self, stage: str) -> None:
        minutes, seconds = divmod(int(self.spent), 60)
        say(f"[{minutes:2}:{seconds:02}] {stage}")


def _read(file: Path, minutes: float = 0.0) -> Record:
    """Reads the state, and migrates a file without `runs`. Such a file has one target, whose run
    is a whole supernet, and does not say how long that was trained."""
    stored = read_settings(file) if file.exists() else {"inputs": {}}
    if "runs" in stored:
        return stored
    if stored["inputs"]:
        stored["inputs"]["validation_file"] = None
    any_shape, stored["runs"] = stored["inputs"].pop("any_shape", False), {}
    if "target" in stored:
        run = TargetRun(RUN, stored["subnet"], any_shape, bool(stored.get("is_trained")), True)
        stored["runs"][stored["target"]] = asdict(run)
        stored |= {"minutes": minutes} if run.is_trained else {}
    dropped = "target", "subnet", "layers", "space", "lessons", "is_trained"
    return {key: value for key, value in stored.items() if key not in dropped}


def _files_in(folder: Path) -> list[Path]:
    """The files of a compression's work. Its state comes last, since that names the others."""
    if not (folder / STATE_FILE).exists():
        return []
    stored, files = _read(folder / STATE_FILE), list[Path]()
    for name in dict.fromkeys([RUN, LEARNED, *stored.get("folders", ())]):
        finish_saving(run := inside(folder, name))
        files += files_of_run(run)
    named = (inside(folder, name) for name in (ORDER_FILE, *stored.get("profiles", ()), STATE_FILE))
    return files + [file for file in named if file.exists()]
