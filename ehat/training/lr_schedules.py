"""Learning rates after the warm-up, as a share of the peak."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Position(NamedTuple):
    """Where a step lies in its schedule."""

    step: int
    warmup: int
    steps: int
    cycles: int

    @property
    def progress(self) -> float:
        return (self.step - self.warmup) / (self.steps - self.warmup)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


SCHEDULES: dict[str, Callable[[Position], float]] = {
    "linear": lambda now: 1 - now.progress,
    "cosine": lambda now: _cosine(now.progress),
    "cosine_with_restarts": lambda now: _cosine(now.progress * now.cycles % 1),
    "inverse_sqrt": lambda now: math.sqrt(max(now.warmup, 1) / max(now.step, 1)),
    "constant": lambda _: 1.0,
}
