"""The files of a run. Only the main rank writes them."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import PathLike, staged, write_json
from ..spaces import SearchSpace

_CONTENTS = ("best", "last", "metrics.jsonl", "results.json", "run.json", "space.json")


def check_is_free(path: PathLike, overwrite: bool) -> None:
    """Refuses a folder that holds trained weights or results."""
    taken = [name for name in ("best", "last", "results.json") if Path(path, name).exists()]
    if taken and not overwrite:
        raise InputError(
            f"{path} already holds a run ({', '.join(taken)}); choose another --output_dir, "
            f"or pass --overwrite"
        )


class RunFolder:
    def __init__(self, path: PathLike, is_writer: bool) -> None:
        self.path, self._is_writer = Path(path), is_writer

    def start(self, settings: dict[str, Any], space: SearchSpace) -> None:
        if not self._is_writer:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        for old in (self.path / name for name in _CONTENTS):
            if old.is_dir():
                shutil.rmtree(old)
            else:
                old.unlink(missing_ok=True)
        write_json(self.path / "run.json", settings)
        space.save(self.path / "space.json")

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
