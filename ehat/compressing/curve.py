"""Writes a compression's search, whose report has the trade-off of speed and quality."""

from contextlib import suppress
from pathlib import Path
from typing import cast

from ..errors import InputError
from ..searching import journal
from ..searching.candidates import Costs
from ..searching.finalists import Verdict
from ..searching.latency.predictor import Predictor
from ..searching.outcome import Outcome
from ..searching.settings import Limits
from ..spaces import Architecture, Space, Subnet
from .findings import Findings
from .recipe import Choice, Recipe
from .settings import Target
from .shapes import spread

_POINTS = 8
_LOSS = "The loss below is the divergence from the source's outputs, on validation rows."


def write_search(
    folder: Path,
    run: Path,
    recipe: Recipe,
    space: Space,
    winner: Choice,
    findings: Findings,
    target: Target,
) -> None:
    clock, predictor = recipe.clock, None
    limit = target.latency_ms or (target.speedup and clock.source_ms / target.speedup)
    costs = Costs(recipe.source, clock.stopwatch.length, clock.predict_ms, Limits(latency_ms=limit))

    def scores(subnet: Architecture) -> dict[str, float]:
        is_winner = subnet == winner.subnet
        return {
            "loss": recipe.gap(
                winner if is_winner else Choice(cast(Subnet, subnet), recipe.supernet)
            )
        }

    folder.mkdir(exist_ok=True)
    journal.clear(folder)
    book = journal.Journal(
        folder, {"fitness": "loss", "validation_data": "the source's outputs"}, scores, costs
    )
    # The deepest at each speed, since that is the outline which the run has trained most.
    by_speed = sorted(cast(list[Subnet], space.extremes()), key=clock.share)
    shown = [winner.subnet]
    for end in spread(range(1, len(by_speed) + 1), _POINTS):
        shown.append(max(by_speed[:end], key=lambda own: (own.num_layers, own.bulk)))
    candidates = [book.candidate(own) for own in dict.fromkeys(shown)]
    book.finish()
    with suppress(InputError):  # a model of very few shapes has too few rows
        predictor = Predictor(clock.profile, space)
    timing = findings.rows[-1].timing._replace(yardstick_ms=None)
    verdict, preface = (
        Verdict(candidates[0], {winner.subnet: timing}),
        [*findings.sentences(), _LOSS],
    )
    Outcome(candidates, verdict, costs, "loss", clock.profile, predictor, (), preface).write(
        folder, str(run), None
    )
