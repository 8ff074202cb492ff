"""Chooses which subnets to score. It is a function of the seed and the scores alone, so a search
resumes by running again on the scores that it has stored."""

import random
from collections.abc import Callable, Sequence

from ..spaces import Architecture, Space
from ..spaces.architecture import Gene
from ..spaces.listed import ListedSpace
from .candidates import Candidate, Constraints, pareto_front
from .settings import SearchSettings

_TRIES = 100  # for a child that is new and within the limits


def is_enumerated(space: Space, settings: SearchSettings) -> bool:
    return isinstance(space, ListedSpace) or space.size <= settings.budget


def planned_scores(space: Space, settings: SearchSettings) -> int:
    return (
        space.size if is_enumerated(space, settings) else settings.budget + settings.parent_size + 2
    )


class EvolutionarySearch:
    def __init__(
        self,
        space: Space,
        settings: SearchSettings,
        constraints: Constraints,
        score: Callable[[Architecture], Candidate],
    ) -> None:
        self._space, self._settings = space, settings
        self._constraints, self._score = constraints, score
        self._rng, self._seen = random.Random(settings.seed), dict[Architecture, Candidate]()

    def run(self) -> list[Candidate]:
        """All that it has scored, in order."""
        space, settings = self._space, self._settings
        if is_enumerated(space, settings):
            return [self._score(subnet) for subnet in space]
        # These ignore the limits, so that the front reaches across the whole space.
        survey = space.sample_distinct(settings.parent_size, settings.seed + 1)
        for subnet in dict.fromkeys([space.smallest, space.largest, *survey]):
            self._seen[subnet] = self._score(subnet)
        is_random = settings.strategy == "random"
        self._add(settings.budget if is_random else settings.population_size, self._sample)
        for _ in range(0 if is_random else settings.evo_iter):
            self._breed(self._parents())
        return list(self._seen.values())

    def _add(self, count: int, draw: Callable[[], Architecture]) -> None:
        for _ in range(count):
            drawn = (draw() for _ in range(_TRIES))
            subnet = next(
                (s for s in drawn if s not in self._seen and self._constraints.allow(s)), None
            )
            if subnet is None:
                return
            self._seen[subnet] = self._score(subnet)

    def _parents(self) -> list[Architecture]:
        """The best within the limits. Without any limit, they are spread along the front."""
        count = self._settings.parent_size
        if not self._constraints.most:
            front = pareto_front(self._seen.values(), self._constraints.axis)
            return [one.subnet for one in self._rng.sample(front, min(count, len(front)))]
        allowed = (one for one in self._seen.values() if self._constraints.allow(one.subnet))
        return [one.subnet for one in sorted(allowed, key=lambda one: one.rank)[:count]]

    def _breed(self, parents: Sequence[Architecture]) -> None:
        settings, rng, parents = self._settings, self._rng, parents or [self._space.smallest]
        self._add(
            settings.mutation_size,
            lambda: self._child([rng.choice(parents)], settings.mutation_prob),
        )
        self._add(settings.crossover_size, lambda: self._child(rng.choices(parents, k=2)))

    def _sample(self) -> Architecture:
        """Under a tight limit nearly every draw misses, so the last is shrunk until it fits."""
        for _ in range(_TRIES):
            if self._constraints.allow(subnet := self._space.sample(self._rng)):
                return subnet
        smallest = self._space.smallest
        while subnet != smallest and not self._constraints.allow(subnet):
            subnet = self._child([subnet, subnet, subnet, smallest])
        return subnet

    def _child(self, parents: Sequence[Architecture], redraw: float = 0.0) -> Architecture:
        """Each size comes from one of the parents that have it, or else is drawn."""
        genomes, rng = [parent.genes() for parent in parents], self._rng

        def pick(gene: Gene, choices: Sequence[int]) -> int:
            inherited = [genes[gene] for genes in genomes if genes.get(gene) in choices]
            return rng.choice(inherited if inherited and rng.random() >= redraw else choices)

        return self._space.assemble(pick)
