"""Finds the fastest correct candidate for each row of the tile table."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from statistics import geometric_mean
from typing import NamedTuple

import torch

from ..backends.triton import tiles
from ..backends.triton.tables import Candidate
from . import timing
from .case import CaseMaker, Overrides, Row
from .compiling import compile_launches
from .journal import Journal, Outcome

LEAST_GAIN = 1.02  # a smaller one over the default may be noise


class Verdict(NamedTuple):
    """The candidate chosen for a row. Speeds are relative to the library's."""

    row: str
    winner: Candidate | None  # None if no candidate is sound, or if the row's baseline is as fast
    speed: float | None
    default_speed: float | None


class Rejection(NamedTuple):
    """A candidate that gave a wrong result, crashed or did not fit the card."""

    rows: Sequence[str]  # all that the kernel serves
    kernel: str
    candidate: Candidate | None
    problem: str
    is_fault: bool


def use_only(rows: Overrides, device: torch.device) -> None:
    """These rows over the defaults, whatever an earlier table holds."""
    tiles.use({**tiles.DEFAULTS, **dict.fromkeys(tiles.DESCRIPTOR_CANDIDATES), **rows}, device)


class Autotuner:
    """Checks and times the candidates of a group of rows, whose kernels are compiled together."""

    def __init__(self, rows: Sequence[Row], journal: Journal, device: torch.device) -> None:
        self._rows, self._journal, self._device = rows, journal, device
        self._rejected: set[tuple[str, Candidate | None]] = set()

    def run(self) -> dict[str, Candidate]:
        """Reports each rejection and each verdict as it comes, and returns the winners.

        Every candidate is checked in the variant that is timed. Only one that would win is
        compiled and checked in all the others, since compiling takes most of the time.
        """
        entries = [(row, tile) for row in self._rows for tile in row.candidates]
        self._compile("timed", [(row, tile, next(iter(row.checks))) for row, tile in entries])
        speeds = {row.name: self._speeds(row) for row in self._rows}

        leaders = []
        for row in self._rows:
            to_beat = max(speeds.get(row.baseline or "", {}).values(), default=0.0)
            for leader in self._ranking(row, speeds[row.name], to_beat)[:1]:
                leaders += [(row, leader, label) for label in row.checks]
        self._compile("leaders", leaders)

        verdicts: dict[str, Verdict] = {}
        for row in self._rows:
            found, baseline = speeds[row.name], verdicts.get(row.baseline or "")
            ranking = self._ranking(row, found, to_beat=(baseline and baseline.speed) or 0.0)
            winner = next((tile for tile in ranking if self._passes_all(row, tile)), None)
            default = tiles.DEFAULTS.get(row.name)
            verdicts[row.name] = Verdict(
                row=row.name,
                winner=winner,
                speed=None if winner is None else found[winner],
                default_speed=None if default is None else found.get(default),
            )
            self._journal.report(verdicts[row.name])
        return {name: found.winner for name, found in verdicts.items() if found.winner is not None}

    def _ranking(self, row: Row, speeds: dict[Candidate, float], to_beat: float) -> list[Candidate]:
        default = tiles.DEFAULTS.get(row.name)
        scores = {
            tile: speed if tile == default else speed / LEAST_GAIN for tile, speed in speeds.items()
        }
        return sorted(
            (tile for tile in scores if scores[tile] > to_beat), key=lambda tile: -scores[tile]
        )

    def _speeds(self, row: Row) -> dict[Candidate, float]:
        timed_variant = next(iter(row.checks))
        ratios: dict[Candidate, list[float]] = {
            tile: [] for tile in row.candidates if self._passes(row, tile, timed_variant)
        }
        for number, make_case in enumerate(row.workloads):
            make_case = cache(make_case)  # once for all candidates, and only if a step needs it
            key = "library", row.baseline or row.name, number
            library = self._journal.once(key, partial(_time_library, make_case))
            if library.problem is not None:
                self._reject(row, None, library)
                return {}
            for tile in list(ratios):
                step = partial(self._time, row, tile, make_case)
                outcome = self._journal.once(("time", row.name, tile, number), step)
                if outcome.problem is None:
                    ratios[tile].append(library.value / outcome.value)
                else:
                    self._reject(row, tile, outcome)
                    del ratios[tile]
        return {tile: geometric_mean(found) for tile, found in ratios.items()}

    def _time(self, row: Row, candidate: Candidate, make_case: CaseMaker) -> float:
        """The result is checked at this size too, where data races have room to show."""
        use_only(row.overrides(candidate), self._device)
        make_case().check()
        return timing.replayed(make_case().run)

    def _passes_all(self, row: Row, candidate: Candidate) -> bool:
        return all(self._passes(row, candidate, label) for label in row.checks)

    def _passes(self, row: Row, candidate: Candidate, label: str) -> bool:
        def check() -> None:
            use_only(row.overrides(candidate), self._device)
            for make_case in row.checks[label]:
                make_case().check()

        if (row.kernel, candidate) in self._rejected:
            return False
        outcome = self._journal.once(("check", row.kernel, candidate, label), check)
        if outcome.problem is not None:
            self._reject(row, candidate, outcome._replace(problem=f"{label}: {outcome.problem}"))
        return outcome.problem is None

    def _reject(self, row: Row, candidate: Candidate | None, outcome: Outcome) -> None:
        self._rejected.add((row.kernel, candidate))
        names = list(row.overrides(candidate))
        problem, is_fault = str(outcome.problem), outcome.is_fault
        self._journal.report(Rejection(names, row.kernel, candidate, problem, is_fault))

    def _compile(self, stage: str, entries: Iterable[tuple[Row, Candidate, str]]) -> None:
        """If the compiler crashes here, the checks compile one by one, and find the culprit."""

        def launch(row: Row, candidate: Candidate, label: str) -> None:
            use_only(row.overrides(candidate), self._device)
            for make_case in row.checks[label]:
                make_case().run()

        distinct = {(row.kernel, tile, label): (row, tile, label) for row, tile, label in entries}
        calls = [partial(launch, *entry) for entry in distinct.values()]
        key = "compile", stage, self._rows[0].name
        self._journal.once(key, partial(compile_launches, calls), is_long=True)


def _time_library(make_case: CaseMaker) -> float:
    return timing.replayed(make_case().run_library)
