"""compress.json: what has been settled in a folder, and how much of the budget that took."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError, say
from ..files import read_own, read_settings, write_json
from ..folders import check_not_in_the_way, inside
from ..training.run_files import files_of_run, remove
from ..types import Record
from .pacing import finish_saving

STATE_FILE, ORDER_FILE, RUN, LEARNED = "compress.json", "order.safetensors", "run", "learned"


def check_is_free(folder: Path, export: str, inputs: Iterable[object]) -> None:
    for own in (Path(one).resolve() for one in inputs if isinstance(one, str | Path)):
        if own.exists() and any(
            own.is_relative_to((folder / x).resolve()) for x in (RUN, LEARNED, export)
        ):
            raise InputError(f"{own} would be replaced; choose another --output_dir")
    if not read_own(folder / STATE_FILE, "inputs"):
        check_not_in_the_way(folder / name for name in (STATE_FILE, ORDER_FILE, RUN, LEARNED))


class State:
    """Time that a kill has cost is not counted, since its work is lost too."""

    def __init__(self, folder: Path, minutes: float, started: float, overwrite: bool) -> None:
        self.folder, self._file, self.budget = folder, folder / STATE_FILE, 60 * minutes
        self._stored: Record = read_settings(self._file) if self._file.exists() else {"inputs": {}}
        if overwrite or self.get("is_clearing"):
            self._clear()
        self._started = started - self._stored.get("seconds", 0)

    def _clear(self) -> None:
        """Exports and searches stay until their targets replace them."""
        write_json(self._file, self._stored | {"is_clearing": True})
        for run in self.folder / RUN, self.folder / LEARNED:
            finish_saving(run)
            remove(files_of_run(run), self.folder)
        for name in ORDER_FILE, *self._stored.get("profiles", ()):
            inside(self.folder, name).unlink(missing_ok=True)
        self._stored = {"inputs": {}}
        write_json(self._file, self._stored)

    def profile(self, name: str) -> Path:
        """Claims a name, since a user's own profile may well have it."""
        if name not in (own := self.get("profiles") or []):
            check_not_in_the_way([self.folder / name])
            self.keep(profiles=[*own, name])
        return self.folder / name

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def get(self, key: str) -> Any:
        return self._stored.get(key)

    def keep(self, **settled: object) -> None:
        self._stored |= {"seconds": self.spent} | settled
        write_json(self._file, self._stored)

    def check_same(self, **inputs: object) -> None:
        """Until something has been learned from them, they may change."""
        old = self._stored["inputs"]
        other = [key for key, value in inputs.items() if old.get(key, value) != value]
        if other and any((self.folder / name).exists() for name in (ORDER_FILE, LEARNED)):
            raise InputError(
                f"{self.folder} holds a compression that differs in {' and '.join(other)}; choose "
                f"another --output_dir, or pass --overwrite"
            )
        self.keep(inputs=old | inputs)

    def announce(self, stage: str) -> None:
        minutes, seconds = divmod(int(self.spent), 60)
        say(f"[{minutes:2}:{seconds:02}] {stage}")
