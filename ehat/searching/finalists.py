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

Time = Callable[[Sequence[Architecture]], dict[Architecture, Timing]]


class Finals(NamedTuple):
    winner: Candidate
    timings: dict[Architecture, Timing]  # of the finalists


def choose_winner(
    candidates: Sequence[Candidate],
    constraints: Constraints,
    time: Time | None,
    profile: Profile | None,
) -> Finals:
    """The best whose median latency, with its noise added, is within the limit."""
    limit, timings = constraints.limits.latency_ms, dict[Architecture, Timing]()
    eligible = [one for one in candidates if constraints.allow(one.subnet, 0 if time else 1)]
    if not (waiting := pareto_front(eligible, constraints.axis)[::-1]):
        raise InputError("no subnet with a finite score meets all the limits at once")
    if time is None or profile is None or limit is None:
        return Finals(waiting[0], time([waiting[0].subnet]) if time else {})

    front, factor = waiting, NOMINATION
    while waiting:
        waiting = [one for one in waiting if constraints.allow(one.subnet, factor)] or waiting[-1:]
        finalists, waiting = waiting[:FINALISTS], waiting[FINALISTS:]
        timings |= time([one.subnet for one in finalists])
        for one in finalists:
            if timings[one.subnet].latency_ms + profile.noise_ms(timings[one.subnet]) <= limit:
                return Finals(one, timings)
        ratios = (timings[one.subnet].latency_ms / one.costs["latency_ms"] for one in finalists)
        factor = NOMINATION * statistics.median(ratios)
    # So near the space's floor, there is no room for the noise.
    fastest = min(
        (one for one in front if one.subnet in timings), key=lambda one: timings[one.subnet]
    )
    if (least := timings[fastest.subnet].latency_ms) > limit:
        raise unreachable("latency_ms", limit, least)
    return Finals(fastest, timings)
