"""The files of a run. Only the main rank writes them."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import PathLike, staged, write_json
from ..spaces import SearchSpace

_CONTENTS = ("best", "last", "metrics.jsonl", "results.json", "run.json", "space.json")
_PREVIOUS = "replaced-run"


def check_is_free(path: PathLike, overwrite: bool) -> None:
    """Refuses a folder that holds trained weights or results."""
    taken = _valuables(Path(path)) + [_PREVIOUS] * Path(path, _PREVIOUS).exists()
    if taken and not overwrite:
        raise InputError(
            f"{path} already holds a run ({', '.join(taken)}); choose another --output_dir, "
            f"or pass --overwrite"
        )


def _valuables(path: Path) -> list[str]:
    return [name for name in ("best", "last", "results.json") if (path / name).exists()]


class RunFolder:
    def __init__(self, path: PathLike, is_writer: bool) -> None:
        self.path, self._is_writer = Path(path), is_writer

    def start(self, settings: dict[str, Any], space: SearchSpace) -> None:
        """Sets an old run aside, until this one has a checkpoint to replace it with."""
        if not self._is_writer:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if _valuables(self.path):
            self.discard_previous()
            (self.path / _PREVIOUS).mkdir()
            for name in _CONTENTS:
                if (self.path / name).exists():
                    (self.path / name).rename(self.path / _PREVIOUS / name)
        (self.path / "metrics.jsonl").unlink(missing_ok=True)
        write_json(self.path / "run.json", settings)
        space.save(self.path / "space.json")

    def discard_previous(self) -> None:
        if self._is_writer and (self.path / _PREVIOUS).exists():
            shutil.rmtree(self.path / _PREVIOUS)

    def log(self, record: dict[str, Any]) -> None:
        if self._is_writer:
            with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")

    def save(self, name: str, model: Any, tokenizer: Any) -> None:
        if self._is_writer:
            model.save_pretrained(self.path / name)
            if tokenizer is not None:
                with staged(self.path / name) as draft:
                    tokenizer.save_pretrained(draft)

    def finish(self, results: dict[str, Any]) -> None:
        if self._is_writer:
            write_json(self.path / "results.json", results)
