"""What a search knows of a subnet: its costs and its scores."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cache
from typing import NamedTuple

from ..errors import InputError
from ..latency.timing import rounded
from ..models.supernet import Supernet
from ..spaces import Architecture, Space
from ..spaces.listed import ListedSpace
from .settings import Limits

_LIMITED = {"latency_ms": "latency_ms", "max_parameters": "parameters", "max_flops": "flops"}


class Candidate(NamedTuple):
    subnet: Architecture
    costs: dict[str, float]
    scores: dict[str, float]
    rank: tuple[float, float]  # lower is better: the fitness, and for ties the loss


@dataclass
class Constraints:
    model: Supernet
    length: int
    predict_ms: Callable[[Architecture], float] | None
    limits: Limits

    def __post_init__(self) -> None:
        self.of = cache(self._of)
        self.most = {_LIMITED[key]: v for key, v in asdict(self.limits).items() if v is not None}

    @property
    def axis(self) -> str:
        """The cost that the front is drawn against."""
        return "latency_ms" if self.predict_ms else next(iter(self.most), "flops")

    def allow(self, subnet: Architecture, latency_factor: float = 1.0) -> bool:
        factors, costs = {"latency_ms": latency_factor}, self.of(subnet)
        return all(costs[key] * factors.get(key, 1) <= most for key, most in self.most.items())

    def check_reachable(self, space: Space, latency_factor: float = 1.0) -> None:
        cheapest = (
            list(space) if isinstance(space, ListedSpace) or space.size < 1000 else [space.smallest]
        )
        for key, most in self.most.items():
            least = min(self.of(subnet)[key] for subnet in cheapest)
            if least * (latency_factor if key == "latency_ms" else 1) > most:
                raise unreachable(key, most, least)

    def _of(self, subnet: Architecture) -> dict[str, float]:
        costs: dict[str, float] = {"parameters": self.model.count_parameters(subnet)}
        costs["flops"] = self.model.count_flops(subnet, self.length)
        return costs | ({"latency_ms": self.predict_ms(subnet)} if self.predict_ms else {})


def unreachable(cost: str, most: float, least: float) -> InputError:
    if cost == "latency_ms":
        return InputError(
            f"no subnet answers in {most:g} ms: the lowest latency of the space is "
            f"{rounded(least, 4)} ms"
        )
    return InputError(
        f"no subnet has {most:,.0f} {cost} or fewer: the space's least is {least:,.0f}"
    )


def pareto_front(candidates: Iterable[Candidate], axis: str) -> list[Candidate]:
    """Those that no cheaper one equals or beats, cheapest first."""
    front, best = [], (math.inf, math.inf)
    for candidate in sorted(candidates, key=lambda one: (one.costs[axis], one.rank)):
        if candidate.rank < best:
            front.append(candidate)
            best = candidate.rank
    return front
