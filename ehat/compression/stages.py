"""The stages that need no training: order the source, propose shapes, and fit them."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_high
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from ..distillation.divergence import TeacherDivergence
from ..distillation.transfer_set import TransferSet
from ..iteration import batched
from ..models.single_stack import SingleStackSupernet
from ..progress_bars import bar
from ..pruning.importance import order_by_scores
from ..pruning.ordering import Ordering, find_ordering
from ..pruning.refitting import at_resolution, refitted
from ..pruning.sorting import dropping_order
from ..spaces import Subnet
from ..types import Batch
from .quality import predicted_classes
from .shapes import Ladder, Shapes, SublayerCosts, layers_of, spread
from .state import ORDER_FILE, CompressionState


class _Stage(NamedTuple):
    share: float  # of the effort
    passes: float = 1  # what a token costs it, in forward passes of the source
    most_tokens: int = 0


_STAGES = {
    "timing": _Stage(0.025),
    "settling": _Stage(0.005),
    "surveying": _Stage(0.02, passes=1, most_tokens=50_000),
    "ordering": _Stage(0.25, passes=6, most_tokens=16_000),
    "layers": _Stage(0.03, passes=0.8, most_tokens=4000),
    "finalists": _Stage(0.04, passes=1.5, most_tokens=8000),
    "racing": _Stage(0.06),
    "curve": _Stage(0.03, passes=1.2, most_tokens=4000),
    "validating": _Stage(0.004, passes=1, most_tokens=8000),
    "testing": _Stage(0.02, passes=1.5, most_tokens=100_000),
}
_LEAST_TOKENS, _BATCH_TOKENS = 512, 512
_TRIED_DEPTHS, _TRIED_LAYERS = 4, 4
_POWERS, _DEPTHS = (1.0, 0.7), (1.15, 1.5)  # the latter over the whole layers that a budget buys
_MOST_BALANCED_CLASSES = 200  # of more, a survey would see hardly any twice
_FITTED_AT_ONCE = 3 * 10**8  # parameters


class Student(NamedTuple):
    """A model, and the shape of the source that it was cut to."""

    subnet: Subnet
    model: SingleStackSupernet
    is_trained: bool = False
    run: str | None = None  # the folder whose best weights it has


@dataclass
class Stages:
    """The work before training, in which each stage gets a share of the time."""

    source: SingleStackSupernet
    training: TransferSet
    validation: TransferSet
    shapes: Shapes
    state: CompressionState
    effort: float  # the seconds of which each stage has its share

    def seconds(self, stage: str) -> float:
        return _STAGES[stage].share * self.effort

    def tokens(self, stage: str, times: int = 1) -> float:
        """The tokens that the stage has time to read so many `times`."""
        tokens = self.seconds(stage) / (times * _STAGES[stage].passes * self.pace)
        return min(max(tokens, _LEAST_TOKENS), _STAGES[stage].most_tokens)

    @cached_property
    @torch.no_grad()
    def pace(self) -> float:
        """The seconds that the source takes for a token."""
        (batch,), times = self.training.batches(_BATCH_TOKENS, _BATCH_TOKENS), []
        for _ in range(3):
            start = time.perf_counter()
            next(iter(self.source(**batch, **self.source.scoring_options(batch)).values())).cpu()
            times.append(time.perf_counter() - start)
        return min(times) / int(self.source.input_format.token_mask(batch).sum())

    @cached_property
    def divergence(self) -> TeacherDivergence:
        rows = self._balanced(self.validation, self.tokens("validating"))
        return TeacherDivergence(self.source, self.validation.batches_of(rows, _BATCH_TOKENS))

    def order(self) -> None:
        """Puts the source's best heads and neurons first, which leaves its outputs as they are."""
        file = self.state.folder / ORDER_FILE
        if not file.exists() or (ordering := Ordering.load(file)) is None:
            self.state.announce("Ordering heads and neurons")
            rows = self._balanced(self.training, self.tokens("ordering"))
            batches = self.training.batches_of(rows, 2 * _BATCH_TOKENS)
            ordering = find_ordering(self.source, bar("Measuring", batches))
            ordering.save(file, rows=torch.tensor(self.training.origins(rows)))
            self.state.keep()
        self._ordering = ordering
        origins = load_file(file)["rows"].tolist()
        self._calibration = self.training.batches_from(origins, 2 * _BATCH_TOKENS)
        self.reordering = order_by_scores(self.source, ordering.scores, None)
        self.reordering.apply(self.source)

    def ladders(self, costs: SublayerCosts, budget: float, any_shape: bool) -> list[Ladder]:
        return (self._free_ladders if any_shape else self._ordinary_ladders)(costs, budget)

    def rivals(self, costs: SublayerCosts) -> list[Ladder]:
        """A free shape, which tells what an ordinary one gives up."""
        return [self.ladder_below(costs, self.shapes.full, any_shape=True)]

    def fallbacks(self, costs: SublayerCosts, settled: Subnet) -> list[Ladder]:
        """What may beat a shape that timing has left smaller than it was proposed."""
        return []

    def _free_ladders(self, costs: SublayerCosts, budget: float) -> list[Ladder]:
        """Proposes free shapes. The curvature misjudges deep cuts, whose errors do not simply add
        up, so some gather the cuts in fewer sublayers, and some keep layers that trials chose."""
        shapes, full, losses = self.shapes, self.shapes.uncut, self._ordering.losses
        ladders = [shapes.free(costs, losses, full, power) for power in _POWERS]
        whole_layers = full.num_layers * budget / costs.of(full)
        depths = {math.ceil(factor * whole_layers) for factor in _DEPTHS}
        depths &= {*range(full.num_layers)}
        order = self._ranked_layers(min(depths)) if depths else []
        for depth in sorted(depths):
            within = shapes.uniform(order[:depth], full.num_heads[0], full.ffn_sizes[0])
            ladders.append(shapes.free(costs, losses, within, may_skip=False))
        return _distinct(ladders, costs, budget)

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
        return _distinct(ladders, costs, budget)

    def ladder_below(self, costs: SublayerCosts, subnet: Subnet, any_shape: bool) -> Ladder:
        """The shapes that are parts of this one."""
        shapes = self.shapes.at(subnet.resolution)
        if any_shape:
            return shapes.free(costs, self._ordering.losses, subnet)
        order = self._by_influence(layers_of(subnet))
        return shapes.ordinary(costs, order, subnet.num_heads[0], subnet.ffn_sizes[0])

    def untried_ladder(self, costs: SublayerCosts, shapes: Shapes, any_shape: bool) -> Ladder:
        """A fair guess at each budget. An ordinary shape loses layers and neurons alike."""
        full = shapes.full
        if any_shape:
            return shapes.free(costs, self._ordering.losses, full)
        order = self._by_influence(layers_of(full))

        def ladder(budget: float) -> Subnet:
            heads, depths = max(shapes.depths_by_heads(costs, budget).items())
            return shapes.ordinary(costs, order[: median_high(depths)], heads)(budget)

        return ladder

    def fits(self, subnets: Sequence[Subnet], stage: str | None = None) -> list[Student]:
        """Fits the subnets on all the calibration text, or on what the `stage` has time for."""
        batches = self._calibration
        if stage is not None:
            batches = batches[: -(-int(self.tokens(stage, len(subnets))) // (2 * _BATCH_TOKENS))]
        at_once = max(_FITTED_AT_ONCE // max(subnet.approx_parameters for subnet in subnets), 1)
        models = [
            model
            for group in batched(subnets, at_once)
            for model in refitted(self.source, group, batches, self._ordering.token_weights)
        ]
        return [*map(Student, subnets, models)]

    def narrowed(self, student: Student, subnet: Subnet) -> Student:
        """A part of the student, fitted to the whole of it."""
        kept = layers_of(student.subnet)
        part = replace(subnet, layers=[kept.index(layer) for layer in layers_of(subnet)])
        token_weights = self._ordering.token_weights[[*student.subnet.sublayer_widths()]]
        token_weights = at_resolution(token_weights, self.source, student.subnet.resolution)
        (model,) = refitted(student.model, [part], self._calibration, token_weights)
        return Student(subnet, model, student.is_trained)

    def rescaled(self, student: Student, subnet: Subnet) -> Student | None:
        """The student as that subnet, if only their resolutions differ."""
        return None

    def _balanced(self, examples: TransferSet, tokens: float) -> list[int]:
        """Rows of so many tokens, in which the source's rare classes have their share."""
        count = min(examples.rows_in(tokens), len(examples))
        if not 0 < len(self.source.class_names) <= _MOST_BALANCED_CLASSES:
            return [*range(count)]
        surveyed = min(self.tokens("surveying"), 2 * tokens) + tokens
        batches: list[Batch] = examples.batches(surveyed, 2 * _BATCH_TOKENS)
        classes = predicted_classes(self.source, batches)
        return rarest_first(classes)[:count]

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
        tried = len(layers) if tokens > _LEAST_TOKENS else _TRIED_LAYERS

        def divergence(kept: list[int]) -> float:
            subnet = self.shapes.uniform([*fixed, *kept], full.num_heads[0], full.ffn_sizes[0])
            return self.divergence(self.source, subnet, round(tokens / _BATCH_TOKENS))

        return fixed + dropping_order(layers, least - len(fixed), tried, divergence)


def _distinct(ladders: Sequence[Ladder], costs: SublayerCosts, budget: float) -> list[Ladder]:
    """One for each shape that is within the budget, or else the first."""
    by_shape = {ladder(budget): ladder for ladder in reversed(ladders)}
    within = [ladder for shape, ladder in by_shape.items() if costs.of(shape) <= budget]
    return within or [ladders[0]]


def rarest_first(classes: Sequence[set[int]]) -> list[int]:
    """The rows in an order in which the classes alternate. A row counts for its rarest class."""
    counts, seen, keys = Counter(name for row in classes for name in row), Counter[int](), []
    for row in classes:
        rarest = min(row, key=counts.__getitem__, default=-1)
        seen[rarest] += 1
        keys.append(seen[rarest])
    return sorted(range(len(classes)), key=keys.__getitem__)
