"""The stages for an encoder-decoder. What each stack costs decides which one loses its layers."""

from dataclasses import dataclass
from typing import cast

from ...spaces import Architecture, TranslationSubnet
from .costs import SublayerCosts
from .shapes import Ladder, spread
from .stages import BATCH_TOKENS, LEAST_TOKENS, POWERS, Stages, distinct
from .two_stack_shapes import LayerId, TwoStackShapes

_TRIED_LAYERS = 2  # of each stack, where there is no time to try all
_TRIED_DEPTHS = 4
_FAIR_WIDTH = 0.5  # of the weights: an untried shape loses a layer before it keeps less


@dataclass
class TwoStackStages(Stages):
    shapes: TwoStackShapes

    def seconds(self, stage: str) -> float:
        """There is no race. Its few updates would cost a tenth of those that the winner gets."""
        return 0.0 if stage == "racing" else super().seconds(stage)

    def ladders(self, costs: SublayerCosts, budget: float, any_shape: bool) -> list[Ladder]:
        shapes, full, losses = self.shapes, self.shapes.full, self._ordering.losses
        order = self._dropping_order(costs, budget)
        later = self._least_useful(costs, shapes.without(full, order))
        # The fewer of those layers go, the narrower the others must be.
        by_count = {
            count: shapes.ladder(
                costs,
                losses,
                shapes.without(full, order[:count]),
                [*order[count:], *later],
                any_shape,
            )
            for count in range(len(order) + 1)
        }
        by_shape = {ladder(budget): count for count, ladder in by_count.items()}
        counts = spread(sorted(by_shape.values()), _TRIED_DEPTHS)
        ladders = [by_count[count] for count in counts]
        if any_shape:
            within, droppable = (
                shapes.without(full, order[: counts[0]]),
                [*order[counts[0] :], *later],
            )
            ladders.append(shapes.ladder(costs, losses, within, droppable, True, POWERS[-1]))
        return distinct(ladders, costs, budget)

    def rivals(self, costs: SublayerCosts) -> list[Ladder]:
        """An untried free shape would say little here, where the choice of layers counts most."""
        return []

    def ladder_below(self, costs: SublayerCosts, subnet: Architecture, any_shape: bool) -> Ladder:
        return self._fair_ladder(self.shapes, costs, cast(TranslationSubnet, subnet), any_shape)

    def untried_ladder(self, costs: SublayerCosts, any_shape: bool) -> Ladder:
        return self._fair_ladder(self.unlimited_shapes, costs, self.shapes.full, any_shape)

    def _fair_ladder(
        self,
        shapes: TwoStackShapes,
        costs: SublayerCosts,
        within: TranslationSubnet,
        any_shape: bool,
    ) -> Ladder:
        droppable, losses = self._least_useful(costs, within), self._ordering.losses
        return shapes.ladder(costs, losses, within, droppable, any_shape, least_share=_FAIR_WIDTH)

    def _least_useful(self, costs: SublayerCosts, within: TranslationSubnet) -> list[LayerId]:
        """The shape's layers by their block influence for their cost. Each stack keeps its best."""
        layers = [
            (n, layer) for n, stack in enumerate(self.shapes.full.stack_units()) for layer in stack
        ]
        influence = dict(zip(layers, self._ordering.block_influence.tolist(), strict=True))
        worth = dict[LayerId, float]()
        for stack, kept in enumerate(within.stack_units()):
            *others, _ = sorted(((stack, layer) for layer in kept), key=influence.__getitem__)
            worth |= {x: influence[x] / self._saving(costs, within, x) for x in others}
        return sorted(worth, key=worth.__getitem__)

    def _saving(self, costs: SublayerCosts, within: TranslationSubnet, layer: LayerId) -> float:
        return costs.of(within) - costs.of(self.shapes.without(within, [layer]))

    def _dropping_order(self, costs: SublayerCosts, budget: float) -> list[LayerId]:
        """Drops the layer that adds least divergence for the time that it saves, again and again,
        until the others are within the budget."""
        shapes, within, order, before = self.shapes, self.shapes.full, [], 0.0
        tokens = self.tokens("layers", len(self.source.blocks()) ** 2 // 3 + 1)
        while costs.of(within) > budget or not shapes.is_small_enough(within):
            if not (tried := self._candidates(costs, within, all_of_them=tokens > LEAST_TOKENS)):
                break
            batches = round(tokens / BATCH_TOKENS)
            after = {
                x: self.divergence(self.source, shapes.without(within, [x]), batches) for x in tried
            }
            price = {x: (after[x] - before) / self._saving(costs, within, x) for x in tried}
            order.append(best := min(tried, key=price.__getitem__))
            within, before = shapes.without(within, [best]), after[best]
        return order

    def _candidates(
        self, costs: SublayerCosts, within: TranslationSubnet, all_of_them: bool
    ) -> list[LayerId]:
        layers = self._least_useful(costs, within)
        by_stack = ([x for x in layers if x[0] == stack] for stack in range(2))
        return [x for some in by_stack for x in some[: None if all_of_them else _TRIED_LAYERS]]
