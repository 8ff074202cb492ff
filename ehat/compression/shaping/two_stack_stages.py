"""The stages for an encoder-decoder. What each stack costs decides which one loses its layers."""

import heapq
from collections.abc import Iterator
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

        def ladder(dropped: list[LayerId], power: float = 1.0) -> Ladder:
            droppable = [*(x for x in order if x not in dropped), *later]
            within = shapes.without(full, dropped)
            return shapes.ladder(costs, losses, within, droppable, any_shape, power)

        # The fewer of those layers go, the narrower the others must be.
        drops = [*(order[:n] for n in range(len(order))), self._needed(order, costs, budget)]
        drops = spread([*{ladder(x)(budget): x for x in drops}.values()], _TRIED_DEPTHS)
        gathered = [ladder(drops[0], POWERS[-1])] if any_shape else []
        return distinct([*map(ladder, drops), *gathered], costs, budget)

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
        """Drops the next layer of whichever stack adds less divergence for the time that it saves,
        until the others are within the budget."""
        drops = heapq.merge(*(self._priced_drops(costs, stack) for stack in range(2)))
        order = list[LayerId]()
        while not self._suffice(order, costs, budget) and (drop := next(drops, None)):
            order.append(drop[1])
        return order

    def _needed(self, order: list[LayerId], costs: SublayerCosts, budget: float) -> list[LayerId]:
        """The last layer to go may save so much that cheap ones can come back."""
        for layer in reversed(order):
            if self._suffice(others := [x for x in order if x != layer], costs, budget):
                order = others
        return order

    def _suffice(self, dropped: list[LayerId], costs: SublayerCosts, budget: float) -> bool:
        left = self.shapes.without(self.shapes.full, dropped)
        return costs.of(left) <= budget and self.shapes.is_small_enough(left)

    def _priced_drops(self, costs: SublayerCosts, stack: int) -> Iterator[tuple[float, LayerId]]:
        """One stack's layers in the order that they go, each with its divergence for its cost. The
        other stack is whole, since beside a broken decoder any encoder would seem as good."""
        shapes, within, before = self.shapes, self.shapes.full, 0.0
        tokens = self.tokens("layers", len(self.source.blocks()) ** 2 // 2)
        while tried := self._candidates(costs, within, stack):
            tried = tried if tokens > LEAST_TOKENS else tried[:_TRIED_LAYERS]
            batches = round(tokens / BATCH_TOKENS)
            after = {
                x: self.divergence(self.source, shapes.without(within, [x]), batches) for x in tried
            }
            best = min(tried, key=after.__getitem__)
            yield (after[best] - before) / self._saving(costs, within, best), best
            within, before = shapes.without(within, [best]), after[best]

    def _candidates(
        self, costs: SublayerCosts, within: TranslationSubnet, stack: int
    ) -> list[LayerId]:
        """A model that writes loses its last layers last. Before a fit, a deep cut may seem better
        without them."""
        layers = [x for x in self._least_useful(costs, within) if x[0] == stack]
        last = stack, max(self.shapes.full.stack_units()[stack])
        return [x for x in layers if x != last or not self.source.is_language_model] or layers
