"""The shapes that compression chooses among. All have the source's hidden size."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import le
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from ...models.heads.images import ImageSupernet
from ...models.single_stack import SingleStackSupernet
from ...pruning.allocation import Option, allocate
from ...spaces import Architecture, Subnet
from ...spaces.architecture import Place
from ...spaces.subnet import shared_sizes
from .costs import SublayerCosts

_FFN_STEPS = 48
_BLOCK = 32  # llama.cpp quantises rows in runs of this length
_BISECTIONS = 10

Item = TypeVar("Item")
Ladder = Callable[[float], Architecture]
"""Shapes of one kind: from a budget, the best that is within it, or else the smallest."""


def ffn_choices(ffn_size: int) -> list[int]:
    step = max(ffn_size // (_FFN_STEPS * _BLOCK), 1) * _BLOCK if ffn_size >= 8 * _BLOCK else 8
    return [*range(step, ffn_size, step), ffn_size]


def lost_by_width(channel_losses: Tensor, units: int, power: float) -> list[float]:
    """What a sublayer loses, to that `power`, if it keeps 0, 1, 2 or more of its `units`."""
    lost = F.pad(channel_losses.double().flip(0).cumsum(0).flip(0), (0, 1)) ** power
    return lost[:: len(channel_losses) // units].tolist()


def small_enough(
    allocated: Ladder, costs: SublayerCosts, is_small_enough: Callable[[Architecture], bool]
) -> Ladder:
    """The same shapes, with less of a budget where they would take too many bytes."""

    def ladder(budget: float) -> Architecture:
        if is_small_enough(subnet := allocated(budget)):
            return subnet
        low, high = 0.0, costs.of(subnet)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if is_small_enough(allocated(middle)) else (low, middle)
        return allocated(low)

    return ladder


class Shapes:
    """The shapes that a model may be cut to. An ordinary one, which transformers' own class can
    hold, has some of the layers, all alike. In a free one, each sublayer has its own width."""

    def __init__(
        self, model: SingleStackSupernet, is_small_enough: Callable[[Architecture], bool]
    ) -> None:
        self.full, self._family = model.full_subnet, model.family
        self.is_small_enough = is_small_enough
        advice = "compress the model that it was cut from"
        self._heads, self._head_size, ffn_size, self._group = shared_sizes(self.full, advice)
        self._ffn_sizes = ffn_choices(ffn_size)
        self._ordinary_ffn_sizes = [size for size in self._ffn_sizes if 8 * size >= ffn_size]
        if model.family.ffn_size is None or model.family.ffn_size_is_ratio:
            stock = partial(model.family.stock_ffn_size, self.full.hidden_size)
            self._ordinary_ffn_sizes = sorted({*map(stock, self._ordinary_ffn_sizes)})
            self._ffn_sizes = sorted({*self._ffn_sizes, *self._ordinary_ffn_sizes})
        self._is_coarse = model.family.ffn_size_is_ratio
        self.resolution, self.resolutions = self.full.resolution, [self.full.resolution]
        if isinstance(model, ImageSupernet):
            self.resolutions = [*model.resolutions[-(-len(model.resolutions) // 4) - 1 :]]
        self.depths = range(-(-self.full.num_layers // 4), self.full.num_layers + 1)
        self.head_counts = [self._heads]
        self._stock_layers = model.stock_layers
        if not model.heads_must_fill_width:
            fewer = (self._whole_groups(self._heads * quarters / 4) for quarters in (2, 3))
            self.head_counts[:0] = sorted(
                {n for n in fewer if n < self._heads and self.full.hidden_size % n == 0}
            )

    def at(self, resolution: int | None) -> "Shapes":
        """The same shapes at another resolution."""
        other = copy.copy(self)
        other.resolution = resolution
        return other

    @property
    def uncut(self) -> Subnet:
        """All the weights, at this resolution."""
        return replace(self.full, resolution=self.resolution)

    def subnet(self, units: Mapping[int, tuple[int, int]]) -> Subnet:
        """The subnet with these heads and this FFN size in each layer."""
        layers = sorted(layer for layer, sizes in units.items() if any(sizes))
        heads, ffn_sizes = zip(*(units[layer] for layer in layers), strict=True)
        return Subnet(
            hidden_size=self.full.hidden_size,
            num_heads=heads,
            ffn_sizes=ffn_sizes,
            head_sizes=[self._head_size] * len(layers),
            layers=layers,
            key_heads=[count // self._group for count in heads],
            resolution=self.resolution,
        )

    def smallest(self, any_shape: bool) -> Subnet:
        coarsest, layers = self.at(self.resolutions[0]), range(self.depths[0])
        if any_shape:
            return coarsest.uniform([0], self._group, self._ffn_sizes[0])
        return coarsest.uniform(layers, self.head_counts[0], self._ordinary_ffn_sizes[0])

    def anchors(self) -> list[Subnet]:
        """The shapes that a latency model is fitted to. They differ in each of its terms."""
        layers, heads, ffn_size = range(self.full.num_layers), self._heads, self._ffn_sizes[-1]
        narrow, half = (self._ffn_sizes[n * (len(self._ffn_sizes) - 1) // 4] for n in (1, 2))
        few = self._whole_groups(heads / 3)
        anchors = [
            self.full,
            self.uniform(layers, heads, narrow),
            self.uniform(layers[::2], heads, ffn_size),
            self.uniform(layers, few, narrow),
            self.subnet({n: (few, 0 if n % 2 else half) for n in layers}),
            replace(self.smallest(any_shape=False), resolution=self.resolution),
            replace(self.smallest(any_shape=True), resolution=self.resolution),
            self.at(self.resolutions[len(self.resolutions) // 3]).uncut,
        ]
        if not self._family.is_causal:
            anchors.append(self.subnet({n: (0 if n % 3 else heads, half) for n in layers}))
        return [*dict.fromkeys(anchors)]

    def ordinary(
        self, costs: SublayerCosts, order: Sequence[int], heads: int, most_neurons: int = 0
    ) -> Callable[[float], Subnet]:
        """The `order`'s layers, with the widest FFN that fits. Where none does, the last go."""
        sizes = self._ordinary_ffn_sizes
        if (
            most_neurons and len(sizes) > 1 and not self._is_coarse
        ):  # a slight miss must not cost a whole layer
            least = min(sizes[0], most_neurons / 2)
            sizes = [size for size in self._ffn_sizes if least <= size <= most_neurons]
        sizes = [size for size in sizes if size <= (most_neurons or size)]
        depths = range(len(order), min(self.depths[0], len(order)) - 1, -1)
        among = order if most_neurons else None  # a part of a shape has no other layers
        subnets = [
            self.uniform(layers, heads, size)
            for layers in (self._stock_layers(order[:depth], among) for depth in depths)
            for size in reversed(sizes)
        ]

        def ladder(budget: float) -> Subnet:
            fitting = (x for x in subnets if costs.of(x) <= budget and self.is_small_enough(x))
            return next(fitting, subnets[-1])

        return ladder

    def depths_by_heads(self, costs: SublayerCosts, budget: float) -> dict[int, list[int]]:
        """The depths of the ordinary shapes within the budget, for each number of heads. A shape
        that is a part of another within the budget is left out."""
        ladders = (
            self.ordinary(costs, range(depth), heads)
            for depth in self.depths
            for heads in self.head_counts
        )
        subnets = [*dict.fromkeys(ladder(budget) for ladder in ladders)]
        subnets = [x for x in subnets if costs.of(x) <= budget and self.is_small_enough(x)]
        sizes = [(x.num_layers, x.num_heads[0], x.ffn_sizes[0]) for x in subnets]
        largest = [a for a in sizes if not any(a != b and all(map(le, a, b)) for b in sizes)]
        depths: dict[int, list[int]] = {}
        for depth, heads, _ in largest:
            depths.setdefault(heads, []).append(depth)
        return depths or {self.head_counts[0]: [self.depths[0]]}

    def free(
        self,
        costs: SublayerCosts,
        losses: Sequence[Tensor],
        within: Subnet,
        power: float = 1.0,
        may_skip: bool = True,
    ) -> Ladder:
        """Free shapes that lie `within` another, by a knapsack over the sublayers, as in ZipLM
        (Kurtic et al., 2023). Each sublayer's loss, from an ordering, counts to that `power`."""
        most, options = within.sublayer_widths(), []
        for place, channel_losses in enumerate(losses):
            is_ffn = bool(place % 2)
            size = 1 if is_ffn else self._head_size
            lost = lost_by_width(channel_losses, len(channel_losses) // size, power)
            counts = self._ffn_sizes if is_ffn else range(self._group, self._heads + 1, self._group)
            counts = [count for count in counts if count * size <= most.get(place, 0)]
            is_needed = place == min(most) or (self._family.is_causal and not is_ffn)
            if not counts or (may_skip and not is_needed):
                counts.insert(0, 0)
            kind = Place(0, 0, is_ffn)
            options.append([Option(n, lost[n], costs.of_sublayer(kind, n)) for n in counts])

        def allocated(budget: float) -> Subnet:
            units = allocate(options, budget / costs.scale_at(self.resolution) - costs.fixed)
            return self.subnet(dict(enumerate(zip(units[::2], units[1::2], strict=True))))

        return small_enough(allocated, costs, self.is_small_enough)

    def uniform(self, layers: Sequence[int], heads: int, ffn_size: int) -> Subnet:
        return self.subnet(dict.fromkeys(layers, (heads, ffn_size)))

    def _whole_groups(self, heads: float) -> int:
        return max(round(heads / self._group), 1) * self._group


def layers_of(subnet: Subnet) -> list[int]:
    return [shape.layer for shape in subnet.layer_shapes()]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most so many, evenly from the first to the last."""
    places = {round(i * (len(items) - 1) / (count - 1)) for i in range(count)} if items else ()
    return [items[place] for place in sorted(places)]
