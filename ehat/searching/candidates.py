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

_COST_OF_LIMIT = {"latency_ms": "latency_ms", "max_parameters": "parameters", "max_flops": "flops"}


class Candidate(NamedTuple):
    """A subnet that has been scored."""

    subnet: Architecture
    costs: dict[str, float]
    scores: dict[str, float]
    rank: tuple[float, float]  # lower is better: the fitness, and for ties the loss


@dataclass
class Constraints:
    """The limits of a search, with the means to cost a subnet: FLOPs are counted at `length`."""

    model: Supernet
    length: int
    limits: Limits
    predict_ms: Callable[[Architecture], float] | None = None

    def __post_init__(self) -> None:
        self.costs = cache(self._costs)
        limits = asdict(self.limits).items()
        self.bounds = {_COST_OF_LIMIT[name]: most for name, most in limits if most is not None}
        # The cost that the Pareto front is drawn against.
        self.axis = "latency_ms" if self.predict_ms else next(iter(self.bounds), "flops")

    def allow(self, subnet: Architecture, latency_factor: float = 1.0) -> bool:
        """Whether the subnet is within all limits, once its predicted latency is scaled."""
        factors, costs = {"latency_ms": latency_factor}, self.costs(subnet)
        return all(costs[key] * factors.get(key, 1) <= most for key, most in self.bounds.items())

    def check_reachable(self, space: Space, latency_factor: float = 1.0) -> None:
        is_small = isinstance(space, ListedSpace) or space.size < 1000
        cheapest = list(space) if is_small else [space.smallest]
        for key, most in self.bounds.items():
            least = min(self.costs(subnet)[key] for subnet in cheapest)
            if least * (latency_factor if key == "latency_ms" else 1) > most:
                raise unreachable(key, most=most, least=least)

    def _costs(self, subnet: Architecture) -> dict[str, float]:
        costs: dict[str, float] = {"parameters": self.model.count_parameters(subnet)}
        costs["flops"] = self.model.count_flops(subnet, self.length)
        return costs | ({"latency_ms": self.predict_ms(subnet)} if self.predict_ms else {})


def unreachable(cost: str, most: float, least: float) -> InputError:
    if cost == "latency_ms":
        floor = f"the lowest latency of the space is {rounded(least, 4)} ms"
        return InputError(f"no subnet answers in {most:g} ms: {floor}")
    floor = f"the space's least is {least:,.0f}"
    return InputError(f"no subnet has {most:,.0f} {cost} or fewer: {floor}")


def pareto_front(candidates: Iterable[Candidate], axis: str) -> list[Candidate]:
    """Returns the candidates that no cheaper one equals or beats, cheapest first."""
    front, best = [], (math.inf, math.inf)
    for candidate in sorted(candidates, key=lambda x: (x.costs[axis], x.rank)):
        if candidate.rank < best:
            front.append(candidate)
            best = candidate.rank
    return front
