"""A search's limits, and how it runs. Each field is also a flag."""

from dataclasses import dataclass

from ..errors import InputError
from ..limits import MAX_SUBNETS
from ..settings import Settings, setting

_STRATEGIES = ("evolution", "random")


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    """The most that a search's winner may cost."""

    latency_ms: float | None = setting(None, "the limit on latency", 0)
    max_parameters: float | None = setting(None, "the limit on parameters, such as 40e6", 0)
    max_flops: float | None = setting(None, "the limit on one sequence's FLOPs", 0)


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The settings of the evolutionary search, with HAT's names and defaults."""

    strategy: str = setting("evolution", "random scores as many subnets", choices=_STRATEGIES)
    fitness: str = setting("loss", "the validation loss, or one of the task's metrics")
    evo_iter: int = setting(30, "rounds after the first population", 0)
    population_size: int = setting(125, "random subnets to begin with", 1)
    parent_size: int = setting(25, "the best, which breed the next round", 1)
    mutation_size: int = setting(50, "mutations in each round", 0)
    crossover_size: int = setting(50, "uniform crossovers in each round", 0)
    mutation_prob: float = setting(0.3, "the probability that a mutation redraws a size", 0, 1)
    seed: int = setting(42, "for the subnets that are drawn", 0)

    @property
    def budget(self) -> int:
        return self.population_size + self.evo_iter * (self.mutation_size + self.crossover_size)

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.budget, self.evo_iter, self.parent_size) > MAX_SUBNETS:
            raise InputError(f"the search would score more than the limit of {MAX_SUBNETS} subnets")
