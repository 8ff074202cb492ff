"""Gathers the worker's results, and keeps the table on disk up to date with them."""

from contextlib import suppress
from pathlib import Path

from ..backends.triton import tables
from .autotuner import Rejection, Verdict
from .worker import Start, Threshold


class TuningResults:
    """The tuned table so far. An earlier run's row is kept until this run has a result for it."""

    def __init__(self, start: Start, path: Path | None) -> None:
        self._table, self._rows = start.table, list(start.candidates)
        self._path = path or tables.users_path(start.table)
        with suppress(OSError, ValueError):
            self._table = tables.read_for(start.table, self._path, start.candidates)
        self._verdicts: dict[str, Verdict] = {}
        self._rejections: dict[tuple[str, tables.Candidate | None], Rejection] = {}
        tables.write(self._table, self._path)  # a place that cannot be written shows at once

    def add(self, result: Verdict | Rejection | Threshold) -> None:
        tiles = self._table.tiles
        if isinstance(result, Threshold):
            self._table.thresholds[result.name] = result.work
        elif isinstance(result, Rejection):
            self._rejections[result.kernel, result.candidate] = result
            for row in result.rows:
                if row in tiles and tiles[row] == result.candidate:
                    del tiles[row]
                    self._verdicts.pop(row, None)
        else:
            self._verdicts[result.row] = result
            tiles.pop(result.row, None)
            if result.winner is not None:
                tiles[result.row] = result.winner
        tables.write(self._table, self._path)

    def summary(self) -> dict[str, object]:
        return {
            "card": self._table.card,
            "path": str(self._path),
            "verdicts": [verdict._asdict() for verdict in self._verdicts.values()],
            "rejections": [rejection._asdict() for rejection in self._rejections.values()],
            "thresholds": self._table.thresholds,
            "not_reached": [row for row in self._rows if row not in self._verdicts],
        }
