"""The recipe's stages that need no training: sort, choose a shape by its fit, and search."""

import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from safetensors.torch import load_file, save_file

from ..bars import bar
from ..files import replacing
from ..models.importance import order_by_scores
from ..models.model_files import WEIGHTS_FILE
from ..models.nesting import dropping_order, unit_scores
from ..models.refitting import refitted
from ..models.stack import StackSupernet
from ..spaces import SearchSpace, Space, Subnet
from ..types import Batch
from .clock import Clock
from .lessons import Lessons
from .racing import Judge, race
from .shapes import Outline, Shapes, spread
from .state import ORDER_FILE, RUN, State

# Each stage's share of the budget, and for those that read text, what a token costs them in
# forward passes of the source.
_SHARES = {"timing": 0.02, "settling": 0.015, "judging": 0.003, "testing": 0.015}
_SHARES |= {"sorting": 0.03, "layers": 0.03, "shapes": 0.05, "fitting": 0.04}
_PASSES = {"sorting": 6, "layers": 0.8, "shapes": 2.8, "fitting": 2.8, "testing": 1.7}
_MOST_TOKENS = {"sorting": 16_000, "layers": 4000, "judging": 8000, "testing": 100_000}
_LEAST_TOKENS, _MOST_FITTED_TOKENS, _BATCH_TOKENS = 512, 32_000, 512

_FASTEST, _SLOWEST = 1.6, 0.6  # the trained range, as multiples of the target's speed
_TRIED_SHAPES, _TRIED_LAYERS = 4, 4


class Choice(NamedTuple):
    """`subnet` is a shape of the source. A fit is a model of that shape alone."""

    subnet: Subnet
    model: StackSupernet
    is_fit: bool = False

    @property
    def parts(self) -> tuple[StackSupernet, Subnet]:
        return self.model, self.model.full_subnet if self.is_fit else self.subnet


@dataclass
class Recipe:
    source: StackSupernet
    training: Lessons
    validation: Lessons
    shapes: Shapes
    clock: Clock
    state: State
    effort: float  # the seconds of which each stage has its share

    def seconds(self, stage: str) -> float:
        return _SHARES[stage] * self.effort

    def tokens(self, stage: str, times: int = 1) -> float:
        """As many as the stage has time to read so many times."""
        tokens = self.seconds(stage) / (times * _PASSES.get(stage, 1) * self.pace)
        return min(max(tokens, _LEAST_TOKENS), _MOST_TOKENS.get(stage, _MOST_FITTED_TOKENS))

    @cached_property
    @torch.no_grad()
    def pace(self) -> float:
        """The seconds that the source takes for a token."""
        (batch,), times = self.training.batches(_BATCH_TOKENS, _BATCH_TOKENS), []
        for _ in range(3):
            start = time.perf_counter()
            next(iter(self.source(**batch, **self.source.scoring_options(batch)).values())).cpu()
            times.append(time.perf_counter() - start)
        return min(times) / int(batch["attention_mask"].sum())

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.source, self.validation.batches(self.tokens("judging"), _BATCH_TOKENS))

    def sort(self) -> None:
        """Puts the source's best heads and neurons first, which leaves its outputs as they are."""
        if not (file := self.state.folder / ORDER_FILE).exists():
            self.state.announce("Sorting heads and neurons")
            batches = self.training.batches(self.tokens("sorting"), 2 * _BATCH_TOKENS)
            scores, turning = unit_scores(self.source, bar("Sorting", batches))
            with replacing(file) as draft:
                save_file({"turning": turning, **{str(n): x for n, x in enumerate(scores)}}, draft)
            self.state.keep()
        stored = load_file(file)
        self._by_turning = stored.pop("turning").argsort(descending=True, stable=True).tolist()
        scores = [stored[str(number)] for number in range(len(stored))]
        order_by_scores(self.source, scores, None).apply(self.source)

    def best_shape(self, limit: float) -> tuple[Subnet, list[int], float]:
        """The one that is nearest to the source once it is fitted, with an order of the layers that
        begins with its own, and its gap. A fine-tuned model may do best without its last layers,
        which only a fit shows."""
        shapes, first_layers = self.shapes, [*range(self.shapes.full.num_layers)]
        sizes = self._within(shapes.outlines(first_layers), limit) or shapes.anchors()[:1]
        sizes = spread(sizes, _TRIED_SHAPES + len(shapes.key_heads) - 1)
        orders = [self._dropping(first_layers, sizes[0].num_layers)]
        orders += [] if self.source.predicts_words else [first_layers]
        tried = {}
        for order in orders:
            for own in sizes:
                tried[replace(own, layers=sorted(order[: own.num_layers]))] = order
        batches = self.training.batches(self.tokens("shapes", len(tried)), 2 * _BATCH_TOKENS)
        gaps = {own: self.gap(self._fitted(own, batches)) for own in bar("Trying shapes", tried)}
        best = min(gaps, key=gaps.__getitem__)
        return best, tried[best], gaps[best]

    def settled(self, subnet: Subnet, order: Sequence[int], limit: float) -> Subnet:
        return self.clock.settled(subnet, order, limit, self.seconds("settling"))

    def fit(self, subnet: Subnet) -> Choice:
        batches = self.training.batches(self.tokens("fitting"), 2 * _BATCH_TOKENS)
        return self._fitted(subnet, batches)

    def gap(self, choice: Choice) -> float:
        return self.judge.mean_gap(*choice.parts)

    def plan(self, limit: float) -> None:
        """Settles the shape to train for, and the space around it, in which no subnet is deeper."""
        self.state.announce("Choosing a shape")
        subnet, order, _ = self.best_shape(limit)
        subnet, shapes = self.settled(subnet, order, limit), self.shapes
        kept, least = [*shapes.outline_of(subnet).layers], limit / _FASTEST
        smaller = self._within(shapes.outlines(kept), least)
        order = self._dropping(kept, smaller[0].num_layers if smaller else shapes.depths[0])
        outlines = [*shapes.outlines(order)]
        around = (shapes.subnet(outline, size) for outline in outlines for size in shapes.ffn_sizes)
        near = [own for own in around if least <= self.clock.share(own) <= limit / _SLOWEST]
        space = SearchSpace.of([subnet, *near, *self._within(outlines, least)])
        self.state.keep(subnet=subnet.to_dict(), layers=order, space=space.to_dict())

    @cached_property
    def supernet(self) -> StackSupernet:
        model = copy.deepcopy(self.source)
        model.load_state_dict(load_file(self.state.folder / RUN / "last" / WEIGHTS_FILE))
        return model

    def search(self, space: Space, limit: float) -> Choice:
        """The best of the trained subnets that is predicted to be within the limit."""
        subnets = cast(list[Subnet], space.extremes())
        within = [own for own in subnets if self.clock.measured(own) <= limit] or subnets[:1]
        widest = {self.shapes.outline_of(own): own for own in within}
        gap = partial(self.judge.gap, self.supernet)
        return Choice(race(widest.values(), gap, len(self.judge.batches)), self.supernet)

    def _fitted(self, subnet: Subnet, batches: Sequence[Batch]) -> Choice:
        return Choice(subnet, refitted(self.source, subnet, batches, is_cautious=True), True)

    def _within(self, outlines: Iterable[Outline], limit: float) -> list[Subnet]:
        return self.shapes.at_the_limit(outlines, lambda own: self.clock.share(own) <= limit)

    def _dropping(self, layers: list[int], least: int) -> list[int]:
        """Every layer is tried if there is time, and else those that turn the stream least."""
        shapes, fixed = self.shapes, [] if self.source.family.has_first_norm else [0]
        free = [layer for layer in self._by_turning if layer in layers and layer not in fixed]
        trials = max(sum(range(least + 1, len(layers) + 1)), 1)
        tokens = self.tokens("layers", trials)
        tried = len(free) if tokens > _LEAST_TOKENS else _TRIED_LAYERS

        def gap(kept: list[int]) -> float:
            outline = Outline((*fixed, *kept), shapes.key_heads[-1])
            subnet = shapes.subnet(outline, shapes.ffn_sizes[-1])
            return self.judge.mean_gap(self.source, subnet, round(tokens / _BATCH_TOKENS))

        return fixed + dropping_order(free, least - len(fixed), tried, gap)
