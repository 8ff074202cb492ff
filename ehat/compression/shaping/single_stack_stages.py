"""The shapes that are proposed for a model with one stack of layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

from ...models.single_stack import SingleStackSupernet
from ...pruning.sorting import dropping_order
from ...spaces import Architecture, Subnet
from .costs import SublayerCosts
from .shapes import Ladder, Shapes, layers_of, spread
from .stages import BATCH_TOKENS, LEAST_TOKENS, POWERS, Stages, distinct

_TRIED_DEPTHS, _TRIED_LAYERS = 4, 4
_DEPTHS = 1.15, 1.5  # over the whole layers that a budget buys
_FIRST_LAYERS = 0.4  # their share of a shape that keeps both ends


@dataclass
class SingleStackStages(Stages):
    source: SingleStackSupernet
    shapes: Shapes

    def ladders(self, costs: SublayerCosts, budget: float, any_shape: bool) -> list[Ladder]:
        return (self._free_ladders if any_shape else self._ordinary_ladders)(costs, budget)

    def _free_ladders(self, costs: SublayerCosts, budget: float) -> list[Ladder]:
        """Proposes free shapes. The curvature misjudges deep cuts, whose errors do not simply add
        up, so some gather the cuts in fewer sublayers, and some keep only a few layers. Those are
        the ones that trials chose, or both ends: a fit mends a wide gap better than trials show."""
        shapes, full, losses = self.shapes, self.shapes.uncut, self._ordering.losses
        ladders = [shapes.free(costs, losses, full, power) for power in POWERS]
        whole_layers = full.num_layers * budget / costs.of(full)
        depths = {math.ceil(factor * whole_layers) for factor in _DEPTHS}
        depths &= {*range(full.num_layers)}
        order = self._ranked_layers(min(depths)) if depths else []
        for depth in sorted(depths):
            first = math.ceil(_FIRST_LAYERS * depth)
            ends = [*range(first), *range(full.num_layers - depth + first, full.num_layers)]
            for layers in order[:depth], ends:
                within = shapes.uniform(layers, full.num_heads[0], full.ffn_sizes[0])
                ladders.append(shapes.free(costs, losses, within, may_skip=False))
        return distinct(ladders, costs, budget)

    def _ordinary_ladders(self, costs: SublayerCosts, budget: float) -> list[Ladder]:
        """Proposes ordinary shapes of a few depths, with the best layers and with the first. A
        fine-tuned model may do best without its last layers, which only a fit shows."""
        shapes = self.shapes
        depths = shapes.depths_by_heads(costs, budget)
        most_heads = max(depths)
        outlines = [(depth, most_heads) for depth in spread(depths.pop(most_heads), _TRIED_DEPTHS)]
        # Heads are the costliest to lose, so each smaller number of them gets only one try.
        outlines += [(median_high(options), heads) for heads, options in depths.items()]
        orders = [self._ranked_layers(min(depth for depth, _ in outlines))]
        if not self.source.is_language_model:
            orders.append([*range(shapes.full.num_layers)])
        ladders = [
            shapes.ordinary(costs, order[:depth], heads)
            for order in orders
            for depth, heads in outlines
        ]
        return distinct(ladders, costs, budget)

    def ladder_below(self, costs: SublayerCosts, subnet: Architecture, any_shape: bool) -> Ladder:
        assert isinstance(subnet, Subnet)
        shapes = self.shapes.at(subnet.resolution)
        if any_shape:
            return shapes.free(costs, self._ordering.losses, subnet)
        order = self._by_influence(layers_of(subnet))
        return shapes.ordinary(costs, order, subnet.num_heads[0], subnet.ffn_sizes[0])

    def untried_ladder(self, costs: SublayerCosts, any_shape: bool) -> Ladder:
        """A fair guess at each budget. An ordinary shape loses layers and neurons alike."""
        shapes, full = self.unlimited_shapes, self.shapes.full
        if any_shape:
            return shapes.free(costs, self._ordering.losses, full)
        order = self._by_influence(layers_of(full))

        def ladder(budget: float) -> Subnet:
            heads, depths = max(shapes.depths_by_heads(costs, budget).items())
            return shapes.ordinary(costs, order[: median_high(depths)], heads)(budget)

        return ladder

    def _by_influence(self, layers: Sequence[int]) -> list[int]:
        """The layers by their block influence. A first layer without a norm cannot go."""
        influence, is_fixed = self._ordering.block_influence, not self.source.family.has_first_norm
        return sorted(layers, key=lambda n: (not (is_fixed and n == 0), -float(influence[n])))

    def _ranked_layers(self, least: int) -> list[int]:
        """Drops layers greedily, trying all if there is time, and else the least influential."""
        full = self.shapes.full
        layers = self._by_influence(range(full.num_layers))
        fixed = [] if self.source.family.has_first_norm else [layers.pop(0)]
        tokens = self.tokens("layers", max(sum(range(least + 1, full.num_layers + 1)), 1))
        tried = len(layers) if tokens > LEAST_TOKENS else _TRIED_LAYERS

        def divergence(kept: list[int]) -> float:
            subnet = self.shapes.uniform([*fixed, *kept], full.num_heads[0], full.ffn_sizes[0])
            return self.divergence(self.source, subnet, round(tokens / BATCH_TOKENS))

        return fixed + dropping_order(layers, least - len(fixed), tried, divergence)
