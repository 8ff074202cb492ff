"""A search's folder: its settings, and each score as soon as it is known."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..evaluation.evaluator import is_better
from ..spaces import Architecture
from ..spaces.subnet_files import parse_subnet
from ..storage.files import check_keys, read_ehat_json, read_settings, write_json
from ..storage.folders import check_not_in_the_way, finish_writing
from ..types import Record, RecordLike
from .candidates import Candidate, Constraints

SETTINGS_FILE, SCORES_FILE, PROFILE_FILE = "search.json", "scores.jsonl", "search-profile.csv"
_RESULTS = ("best.json", "results.json", "report.html")


def stored_settings(folder: Path) -> Record:
    """Returns the search's settings, or none if it has no scores to continue from."""
    has_both = (folder / SETTINGS_FILE).exists() and (folder / SCORES_FILE).exists()
    return read_settings(folder / SETTINGS_FILE) if has_both else {}


def results_in(folder: Path) -> list[str]:
    translates = "encoder_width" in read_ehat_json(folder / "best.json")
    names = ("best.yml", *_RESULTS) if translates else _RESULTS
    return [name for name in names if (folder / name).exists()]


def check_is_free(folder: Path, may_have_search: bool) -> None:
    """Refuses a folder that is taken. Files are a search's only if they lie beside its settings."""
    finish_writing(folder)
    if not read_ehat_json(folder / SETTINGS_FILE, "fitness"):
        taken = [folder / name for name in (SETTINGS_FILE, SCORES_FILE, *_RESULTS)]
        if (profile := folder / PROFILE_FILE).exists():  # a search may be stopped while it times
            with profile.open("rb") as file:
                if not file.readline(999).startswith(b"latency_ms,spread_ms,"):
                    taken.append(profile)
        check_not_in_the_way(taken)
    elif not may_have_search:
        raise InputError(
            f"{folder} already holds a search; continue it with --resume, choose another "
            f"--output_dir, or pass --overwrite"
        )


def clear(folder: Path) -> None:
    for name in *results_in(folder), SCORES_FILE, SETTINGS_FILE:
        (folder / name).unlink(missing_ok=True)


@dataclass
class ScoreLog:
    """A search's scores, each computed once and then appended to a file."""

    folder: Path
    settings: RecordLike
    evaluate: Callable[[Architecture], RecordLike]
    constraints: Constraints

    def __post_init__(self) -> None:
        self._file, self.scores = self.folder / SCORES_FILE, dict[Architecture, dict[str, float]]()
        if (self.folder / SETTINGS_FILE).exists():
            self._read()
        else:  # without settings, no earlier scores count
            self.save_settings(finished=False)
            self._file.write_bytes(b"")

    def save_settings(self, finished: bool) -> None:
        write_json(self.folder / SETTINGS_FILE, {**self.settings, "finished": finished})

    def candidate(self, subnet: Architecture) -> Candidate:
        if subnet not in self.scores:
            scores = {k: v for k, v in self.evaluate(subnet).items() if isinstance(v, float)}
            with self._file.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"scores": scores, "subnet": subnet.to_dict()}) + "\n")
            self.scores[subnet] = scores
        scores, fitness = self.scores[subnet], self.settings["fitness"]
        sign = 1 if is_better(fitness, 0, 1) else -1
        rank = sign * scores.get(fitness, math.nan), scores["loss"]
        rank = rank if all(map(math.isfinite, rank)) else (math.inf, math.inf)
        return Candidate(subnet, self.constraints.costs(subnet), scores, rank)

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
