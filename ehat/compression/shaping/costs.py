"""A linear model of what a shape costs, in time or in bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...spaces import Architecture
from ...spaces.architecture import Place


def kind_of(place: Place) -> int:
    """Numbers the kinds of sublayer: an attention and an FFN, and then a decoder's three."""
    return 2 * place.stack + place.sublayer


class SublayerCosts(NamedTuple):
    fixed: float
    running: Sequence[float]  # by kind, for each sublayer that runs
    unit: Sequence[float]  # by kind, for each head or neuron
    resolution: int = 0  # of an image model, for which the above hold
    exponent: float = 0.0  # of the resolution, by which they all grow

    @staticmethod
    def terms(subnet: Architecture) -> list[int]:
        """What `fixed`, and each entry of `running` and of `unit`, is multiplied by."""
        kinds = 3 * len(subnet.stack_units()) - 1
        running, units = [0] * kinds, [0] * kinds
        for place, count in subnet.units().items():
            running[kind_of(place)] += 1
            units[kind_of(place)] += count
        return [1, *running, *units]

    def of(self, subnet: Architecture) -> float:
        sublayers = sum(self.of_sublayer(place, count) for place, count in subnet.units().items())
        return (self.fixed + sublayers) * self.scale_at(subnet.resolution)

    def scale_at(self, resolution: int | None) -> float:
        return (
            (resolution / self.resolution) ** self.exponent if resolution and self.exponent else 1
        )

    def of_sublayer(self, place: Place, units: int) -> float:
        kind = kind_of(place)
        return self.running[kind] + self.unit[kind] * units if units else 0.0
