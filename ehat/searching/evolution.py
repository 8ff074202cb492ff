"""Chooses which subnets to score. It is a function of the seed and the scores alone, so a search
resumes by running again on the scores that it has stored."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..spaces import Architecture, Space
from ..spaces.architecture import Gene
from ..spaces.listed import ListedSpace
from .candidates import Candidate, Constraints, pareto_front
from .settings import SearchSettings

_TRIES = 100  # for a child that is new and within the limits


def is_enumerated(space: Space, settings: SearchSettings) -> bool:
    return isinstance(space, ListedSpace) or space.size <= settings.budget


def planned_scores(space: Space, settings: SearchSettings) -> int:
    initial = settings.parent_size + 2  # a random few, and the space's two ends
    return space.size if is_enumerated(space, settings) else initial + settings.budget


@dataclass
class EvolutionarySearch:
    """HAT's evolutionary search, by mutation and uniform crossover. It enumerates a small space."""

    space: Space
    settings: SearchSettings
    constraints: Constraints
    score: Callable[[Architecture], Candidate]

    def __post_init__(self) -> None:
        self._rng, self._seen = random.Random(self.settings.seed), dict[Architecture, Candidate]()

    def run(self) -> list[Candidate]:
        """Returns every candidate that it has scored, in order."""
        space, settings = self.space, self.settings
        if is_enumerated(space, settings):
            return [self.score(subnet) for subnet in space]
        # These ignore the limits, so that the front reaches across the whole space.
        initial = space.sample_distinct(settings.parent_size, settings.seed + 1)
        for subnet in dict.fromkeys([space.smallest, space.largest, *initial]):
            self._seen[subnet] = self.score(subnet)
        is_random = settings.strategy == "random"
        self._add(settings.budget if is_random else settings.population_size, self._sample)
        for _ in range(0 if is_random else settings.evo_iter):
            self._breed([parent.subnet for parent in self._parents()] or [space.smallest])
        return list(self._seen.values())

    def _add(self, count: int, draw: Callable[[], Architecture]) -> None:
        """Scores `count` new subnets within the limits, or as many as `draw` finds."""
        for _ in range(count):
            drawn = (draw() for _ in range(_TRIES))
            usable = (x for x in drawn if x not in self._seen and self.constraints.allow(x))
            if (subnet := next(usable, None)) is None:
                return
            self._seen[subnet] = self.score(subnet)

    def _parents(self) -> list[Candidate]:
        """Returns the best within the limits. Without any, they are spread along the front."""
        count = self.settings.parent_size
        if not self.constraints.bounds:
            front = pareto_front(self._seen.values(), self.constraints.axis)
            return self._rng.sample(front, min(count, len(front)))
        allowed = (self._seen[subnet] for subnet in self._seen if self.constraints.allow(subnet))
        return sorted(allowed, key=lambda candidate: candidate.rank)[:count]

    def _breed(self, parents: Sequence[Architecture]) -> None:
        settings, rng, redraw = self.settings, self._rng, self.settings.mutation_prob
        self._add(settings.mutation_size, lambda: self._child([rng.choice(parents)], redraw))
        self._add(settings.crossover_size, lambda: self._child(rng.choices(parents, k=2)))

    def _sample(self) -> Architecture:
        """Draws a subnet within the limits. Under a tight one all miss, so the last is shrunk."""
        for _ in range(_TRIES):
            if self.constraints.allow(subnet := self.space.sample(self._rng)):
                return subnet
        smallest = self.space.smallest
        while subnet != smallest and not self.constraints.allow(subnet):
            subnet = self._child([subnet, subnet, subnet, smallest])
        return subnet

    def _child(self, parents: Sequence[Architecture], redraw: float = 0.0) -> Architecture:
        """Takes each size from a parent that has it, or with probability `redraw` draws it anew."""
        genomes, rng = [parent.genes() for parent in parents], self._rng

        def pick(gene: Gene, choices: Sequence[int]) -> int:
            inherited = [genes[gene] for genes in genomes if genes.get(gene) in choices]
            return rng.choice(inherited if inherited and rng.random() >= redraw else choices)

        return self.space.assemble(pick)
