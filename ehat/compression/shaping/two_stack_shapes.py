"""The shapes that an encoder-decoder may be cut to."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ...errors import InputError
from ...models.two_stacks.supernet import TwoStackSupernet
from ...pruning.allocation import Option, allocate
from ...spaces import Architecture, TranslationSubnet
from ...spaces.architecture import Place
from .costs import SublayerCosts, kind_of
from .shapes import Ladder, ffn_choices, lost_by_width, small_enough

LayerId = tuple[int, int]  # a stack, and the source's layer in it
_LEAST_FFN = 1 / 8  # of an ordinary shape


class TwoStackShapes:
    """An ordinary shape has some of each stack's layers, with all their heads and one FFN size for
    the stack. In a free one, each sublayer has its own width. A layer goes only as a whole."""

    def __init__(
        self, model: TwoStackSupernet, is_small_enough: Callable[[Architecture], bool]
    ) -> None:
        self.full, self.is_small_enough = model.full_subnet, is_small_enough
        layers = [{*stack.values()} for stack in self.full.stack_units()]
        if any(len(kinds) > 1 for kinds in layers):
            raise InputError(
                "this model's layers differ in size: compress the model that it was cut from"
            )
        self._ffn_sizes = [ffn_choices(kinds.pop()[-1]) for kinds in layers]
        self._shares_ffn_size = len({keys.ffn_size for keys in model.family.keys.values()}) == 1

    def sized(self, within: TranslationSubnet, units: Mapping[Place, int]) -> TranslationSubnet:
        """That shape's layers, with these heads and neurons."""
        names = {(0, 0): "encoder_heads", (0, 1): "encoder_ffn_sizes", (1, 0): "decoder_heads"}
        names |= {(1, 1): "cross_heads", (1, 2): "decoder_ffn_sizes"}
        sizes: dict[str, list[int]] = {name: [] for name in names.values()}
        for place in within.units():
            sizes[names[place.stack, place.sublayer]].append(units[place])
        return replace(within, **sizes)  # type: ignore[arg-type]

    def scaled(self, within: TranslationSubnet, shares: Sequence[float]) -> TranslationSubnet:
        """That shape with a share of each kind of sublayer, in the order of a cost's terms."""
        units = {}
        for place, count in within.units().items():
            wanted = shares[kind_of(place)] * count
            units[place] = min(self._choices(place, count), key=lambda n: abs(n - wanted))
        return self.sized(within, units)

    def without(self, within: TranslationSubnet, layers: Sequence[LayerId]) -> TranslationSubnet:
        stacks = enumerate(within.stack_units())
        kept = ([n for n in stack if (number, n) not in layers] for number, stack in stacks)
        return within.only_layers(*kept)

    def smallest(self, any_shape: bool) -> TranslationSubnet:
        shares = [0] * 5 if any_shape else [1, _LEAST_FFN, 1, 1, _LEAST_FFN]
        return self.scaled(self.full.only_layers([0], [0]), shares)

    def anchors(self) -> list[TranslationSubnet]:
        """The shapes that a latency model is fitted to. Each grows one of its terms from next to
        nothing, since the noise of a whole model's time would hide that of its encoder."""
        narrowest, (encoder, decoder) = [0] * 5, self.full.stack_units()
        deep = self.full.only_layers([*encoder], [0]), self.full.only_layers([0], [*decoder])
        anchors = [self.full, self.smallest(any_shape=True)]
        anchors += (self.scaled(shape, narrowest) for shape in deep)
        for kind in range(5):
            anchors.append(self.scaled(deep[kind > 1], [n == kind for n in range(5)]))
        return [*dict.fromkeys(anchors)]

    def ladder(
        self,
        costs: SublayerCosts,
        losses: Sequence[Tensor],
        within: TranslationSubnet,
        droppable: Sequence[LayerId],
        any_shape: bool,
        power: float = 1.0,
        least_share: float = 0.0,
    ) -> Ladder:
        """The parts of a shape that lose least by an ordering's `losses`. Layers go, in the order
        given, until those that are left can keep the `least_share` of their weights."""
        lost = {
            place: lost_by_width(channels, count, power)
            for (place, count), channels in zip(self.full.units().items(), losses, strict=True)
        }
        cut = self._free if any_shape else self._ordinary

        def at(budget: float) -> TranslationSubnet:
            for count in range(len(droppable) + 1):
                layers = self.without(within, droppable[:count])
                subnet = cut(costs, lost, layers, budget)
                is_wide = subnet.approx_parameters >= least_share * layers.approx_parameters
                if is_wide and costs.of(subnet) <= budget:
                    break
            return subnet

        return small_enough(at, costs, self.is_small_enough)

    def _choices(self, place: Place, most: int) -> Sequence[int]:
        if place.sublayer <= place.stack:  # an attention
            return range(1, most + 1)
        return [size for size in self._ffn_sizes[place.stack] if size <= most]

    def _free(
        self,
        costs: SublayerCosts,
        lost: Mapping[Place, Sequence[float]],
        within: TranslationSubnet,
        budget: float,
    ) -> TranslationSubnet:
        options = [
            [
                Option(n, lost[place][n], costs.of_sublayer(place, n))
                for n in self._choices(place, most)
            ]
            for place, most in within.units().items()
        ]
        widths = allocate(options, budget - costs.fixed)
        return self.sized(within, dict(zip(within.units(), widths, strict=True)))

    def _ordinary(
        self,
        costs: SublayerCosts,
        lost: Mapping[Place, Sequence[float]],
        within: TranslationSubnet,
        budget: float,
    ) -> TranslationSubnet:
        units, stacks = within.units(), []
        ffns = [[x for x in units if x.stack == n and x.sublayer == n + 1] for n in range(2)]
        for places, sizes in zip(ffns, self._ffn_sizes, strict=True):
            most = units[places[0]]
            allowed = (n for n in sizes if min(_LEAST_FFN * sizes[-1], most / 2) <= n <= most)
            stacks.append(
                [
                    Option(
                        width=size,
                        loss=sum(lost[place][size] for place in places),
                        cost=len(places) * costs.of_sublayer(places[0], size),
                    )
                    for size in allowed
                ]
            )
        pairs = [
            *(zip(*stacks, strict=True) if self._shares_ffn_size else itertools.product(*stacks))
        ]
        spare = budget - costs.of(within) + sum(options[-1].cost for options in stacks)
        fitting = [pair for pair in pairs if pair[0].cost + pair[1].cost <= spare] or pairs[:1]
        best = min(fitting, key=lambda pair: pair[0].loss + pair[1].loss)
        chosen = {place: x.width for places, x in zip(ffns, best, strict=True) for place in places}
        return self.sized(within, units | chosen)
