"""Picks the winner. A prediction only nominates: where it can be, the latency is measured."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..latency.profile_file import Profile
from ..latency.timing import Timing
from ..spaces import Architecture
from .candidates import Candidate, Constraints, pareto_front, unreachable

FINALISTS = 8
NOMINATION = 0.95  # a subnet that is predicted a little over the limit may still meet it


class Finals(NamedTuple):
    """A search's winner, and the timings of the finalists."""

    winner: Candidate
    timings: dict[Architecture, Timing]


def choose_winner(
    candidates: Sequence[Candidate],
    constraints: Constraints,
    measure: Callable[[Sequence[Architecture]], dict[Architecture, Timing]] | None,
    profile: Profile | None,
) -> Finals:
    """Picks the best candidate whose median latency, with its noise added, is within the limit."""
    limit, timings = constraints.limits.latency_ms, dict[Architecture, Timing]()
    eligible = [x for x in candidates if constraints.allow(x.subnet, 0 if measure else 1)]
    front = {x.subnet: x for x in reversed(pareto_front(eligible, constraints.axis))}
    if not (waiting := list(front)):
        raise InputError("no subnet with a finite score meets all the limits at once")
    if measure is None or profile is None or limit is None:
        return Finals(front[waiting[0]], measure(waiting[:1]) if measure else {})

    factor = NOMINATION
    while waiting:
        waiting = [x for x in waiting if constraints.allow(x, factor)] or waiting[-1:]
        finalists, waiting = waiting[:FINALISTS], waiting[FINALISTS:]
        timings |= measure(finalists)
        for subnet in finalists:
            if timings[subnet].latency_ms + profile.noise_ms(timings[subnet]) <= limit:
                return Finals(front[subnet], timings)
        ratios = (timings[x].latency_ms / front[x].costs["latency_ms"] for x in finalists)
        factor = NOMINATION * statistics.median(ratios)
    # So near the space's floor, there is no room for the noise.
    fastest = min(timings, key=timings.__getitem__)
    if (least := timings[fastest].latency_ms) > limit:
        raise unreachable("latency_ms", most=limit, least=least)
    return Finals(front[fastest], timings)
