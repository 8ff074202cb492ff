"""Gives each sublayer the width at which the model loses least for its latency."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_GRID = 4000  # steps of the budget


class Option(NamedTuple):
    """A width that a sublayer may have."""

    width: int
    loss: float
    cost: float


def allocate(sublayers: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """The widths with the least summed loss whose costs sum to the budget at most, or else the
    cheapest. A sublayer that vanishes also saves its fixed cost, so no price on cost would find
    every best choice. This solves the multiple-choice knapsack on a grid instead."""
    cheapest = [min(options, key=lambda option: option.cost) for options in sublayers]
    if (spare := budget - sum(option.cost for option in cheapest)) <= 0:
        return [option.width for option in cheapest]
    steps = [
        [math.ceil(_GRID * (option.cost - base.cost) / spare) for option in options]
        for options, base in zip(sublayers, cheapest, strict=True)
    ]
    least_loss, choices = np.zeros(_GRID + 1), []  # by the steps that may be spent
    for options, costs in zip(sublayers, steps, strict=True):
        losses = np.full((len(options), _GRID + 1), np.inf)
        for row, option, cost in zip(losses, options, costs, strict=True):
            if cost <= _GRID:
                row[cost:] = least_loss[: _GRID + 1 - cost] + option.loss
        choices.append(losses.argmin(0))
        least_loss = losses.min(0)
    widths, left = list[int](), _GRID
    for options, costs, chosen in reversed([*zip(sublayers, steps, choices, strict=True)]):
        widths.insert(0, options[chosen[left]].width)
        left -= costs[chosen[left]]
    return widths
