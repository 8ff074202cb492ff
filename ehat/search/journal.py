"""A search's folder: its settings, and each score as soon as it is known."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import check_keys, read_settings, write_json
from ..spaces import Architecture
from ..spaces.catalogue import parse_subnet
from ..tasks.evaluation import is_better
from .candidates import Candidate, Costs

SETTINGS_FILE, SCORES_FILE, PROFILE_FILE = "search.json", "scores.jsonl", "search-profile.csv"
_RESULTS = ("best.json", "best.yml", "results.json", "report.html")


def stored_settings(folder: Path) -> dict[str, Any]:
    return read_settings(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}


def check_is_free(folder: Path) -> None:
    if taken := [
        name for name in (SETTINGS_FILE, SCORES_FILE, *_RESULTS) if (folder / name).exists()
    ]:
        raise InputError(
            f"{folder} already holds a search ({', '.join(taken)}); continue it with --resume, "
            f"choose another --output_dir, or pass --overwrite"
        )


def clear(folder: Path) -> None:
    for name in SETTINGS_FILE, *_RESULTS:
        (folder / name).unlink(missing_ok=True)


class Journal:
    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        evaluate: Callable[[Architecture], Mapping[str, Any]],
        costs: Costs,
    ) -> None:
        """A folder without settings has no scores that count."""
        self._folder, self._settings = folder, settings
        self._evaluate, self._costs = evaluate, costs
        self._file, self.scores = folder / SCORES_FILE, dict[Architecture, dict[str, float]]()
        if (folder / SETTINGS_FILE).exists():
            self._read()
        else:
            self._file.write_bytes(b"")
            write_json(folder / SETTINGS_FILE, {**settings, "finished": False})

    def finish(self) -> None:
        write_json(self._folder / SETTINGS_FILE, {**self._settings, "finished": True})

    def candidate(self, subnet: Architecture) -> Candidate:
        if subnet not in self.scores:
            scores = {k: v for k, v in self._evaluate(subnet).items() if isinstance(v, float)}
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"scores": scores, "subnet": subnet.to_dict()}) + "\n")
            self.scores[subnet] = scores
        scores, fitness = self.scores[subnet], self._settings["fitness"]
        sign = 1 if is_better(fitness, 0, 1) else -1
        rank = sign * scores.get(fitness, math.nan), scores["loss"]
        rank = rank if all(map(math.isfinite, rank)) else (math.inf, math.inf)
        return Candidate(subnet, self._costs.of(subnet), scores, rank)

    def _read(self) -> None:
        *lines, torn = self._file.read_bytes().split(b"\n")
        for number, line in enumerate(lines, 1):
            where = f"{self._file}, line {number}"
            try:
                check_keys(record := json.loads(line), where, required=["scores", "subnet"])
                check_keys(record["scores"], where, required=["loss"])
                scores = {key: float(value) for key, value in record["scores"].items()}
            except (ValueError, TypeError) as error:
                raise InputError(f"{where} is damaged ({error}); delete that line") from None
            self.scores[parse_subnet(record["subnet"], where)] = scores
        with self._file.open("ab") as file:
            file.truncate(file.tell() - len(torn))
