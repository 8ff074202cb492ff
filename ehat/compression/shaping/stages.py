"""The stages that need no training: order the source, propose shapes, and fit them."""

import copy
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from ...distillation.divergence import TeacherDivergence
from ...distillation.transfer_set import TransferSet
from ...models.supernet import Supernet
from ...process import rounding_products
from ...progress_bars import bar
from ...pruning.importance import order_by_scores
from ...pruning.ordering import Ordering, find_ordering
from ...pruning.refitting import at_resolution, refitted
from ...spaces import Architecture
from ...types import Batch
from ..quality import predicted_classes
from ..state import ORDER_FILE, CompressionState
from .costs import SublayerCosts
from .shapes import Ladder


class _Stage(NamedTuple):
    share: float  # of the effort
    passes: float = 1  # what a token costs it, in forward passes of the source
    most_tokens: int = 0


_STAGES = {
    "timing": _Stage(0.025),
    "settling": _Stage(0.005),
    "writing": _Stage(0.2),  # an encoder-decoder's targets
    "surveying": _Stage(0.02, passes=1, most_tokens=50_000),
    "ordering": _Stage(0.25, passes=9, most_tokens=16_000),  # and the last fit, on its tokens
    "fitting": _Stage(0.1, passes=2.3, most_tokens=200_000),  # a language model's further text
    "layers": _Stage(0.03, passes=0.8, most_tokens=4000),
    "finalists": _Stage(0.04, passes=1.5, most_tokens=8000),
    "racing": _Stage(0.06),
    "mending": _Stage(0.05),  # beyond the budget, if the last timing asks for a further cut
    "curve": _Stage(0.03, passes=1.2, most_tokens=4000),
    "validating": _Stage(0.004, passes=1, most_tokens=8000),
    "testing": _Stage(0.02, passes=1.5, most_tokens=100_000),
}
LEAST_TOKENS, BATCH_TOKENS = 512, 512
POWERS = 1.0, 0.7  # of a sublayer's loss; the lower gathers the cuts in fewer sublayers
_MOST_BALANCED_CLASSES = 200  # of more, a survey would see hardly any twice


class Student(NamedTuple):
    """A model, and the shape of the source that it was cut to."""

    subnet: Architecture
    model: Supernet
    is_trained: bool = False
    run: str | None = None  # the folder whose best weights it has


@dataclass
class Stages:
    """The work before training, in which each stage gets a share of the time."""

    source: Supernet
    training: TransferSet
    validation: TransferSet
    shapes: Any  # a subclass's kind
    state: CompressionState
    effort: float  # the seconds of which each stage has its share

    @property
    def in_bf16(self) -> bool:
        """Whether fits and divergences multiply in bf16."""
        return False

    def seconds(self, stage: str) -> float:
        return _STAGES[stage].share * self.effort

    def tokens(self, stage: str, times: int = 1) -> float:
        """The tokens that the stage has time to read so many `times`."""
        return min(self._affordable_tokens(stage, times), _STAGES[stage].most_tokens)

    def _affordable_tokens(self, stage: str, times: int) -> float:
        return max(self.seconds(stage) / (times * _STAGES[stage].passes * self.pace), LEAST_TOKENS)

    @cached_property
    @torch.no_grad()
    def pace(self) -> float:
        """The seconds that the source takes for a token."""
        (batch,), times = self.training.batches(BATCH_TOKENS, BATCH_TOKENS), []
        for _ in range(3):
            start = time.perf_counter()
            next(iter(self.source(**batch, **self.source.scoring_options(batch)).values())).cpu()
            times.append(time.perf_counter() - start)
        return min(times) / int(self.source.input_format.token_mask(batch).sum())

    @cached_property
    def divergence(self) -> TeacherDivergence:
        rows = self._balanced(self.validation, self.tokens("validating"))
        batches = self.validation.batches_of(rows, BATCH_TOKENS)
        return TeacherDivergence(self.source, batches, self.in_bf16)

    def order(self) -> None:
        """Puts the source's best heads and neurons first, which leaves its outputs as they are."""
        file = self.state.folder / ORDER_FILE
        if not file.exists() or (ordering := Ordering.load(file)) is None:
            self.state.announce("Ordering heads and neurons")
            rows = self._balanced(self.training, self.tokens("ordering"))
            batches = self.training.batches_of(rows, 2 * BATCH_TOKENS)
            ordering = self._found_ordering(bar("Measuring", batches))
            ordering.save(file, rows=torch.tensor(self.training.origins(rows)))
            self.state.keep()
        self._ordering = ordering
        origins = load_file(file)["rows"].tolist()
        self._calibration = self.training.batches_from(origins, 2 * BATCH_TOKENS)
        self.reordering = order_by_scores(self.source, ordering.scores, None)
        self.reordering.apply(self.source)

    def ladders(self, costs: SublayerCosts, budget: float, any_shape: bool) -> list[Ladder]:
        """The kinds of shape that are worth a fit at this budget."""
        raise NotImplementedError

    def ladder_below(self, costs: SublayerCosts, subnet: Architecture, any_shape: bool) -> Ladder:
        """The shapes that are parts of this one."""
        raise NotImplementedError

    def untried_ladder(self, costs: SublayerCosts, any_shape: bool) -> Ladder:
        """A fair guess at each budget, whatever its bytes."""
        raise NotImplementedError

    @property
    def unlimited_shapes(self) -> Any:
        shapes = copy.copy(self.shapes)
        shapes.is_small_enough = lambda _: True
        return shapes

    def rivals(self, costs: SublayerCosts) -> list[Ladder]:
        """A free shape, which tells what an ordinary one gives up."""
        return [self.ladder_below(costs, self.shapes.full, any_shape=True)]

    def fallbacks(self, costs: SublayerCosts, settled: Architecture) -> list[Ladder]:
        """What may beat a shape that timing has left smaller than it was proposed."""
        return []

    def fits(self, subnets: Sequence[Architecture], stage: str | None = None) -> list[Student]:
        """Fits the subnets on all the calibration text, or on what the `stage` has time for."""
        batches = self._calibration
        if stage is not None:
            batches = batches[: -(-int(self.tokens(stage, len(subnets))) // (2 * BATCH_TOKENS))]
        return self._fitted(subnets, batches, self._ordering.token_weights)

    def narrowed(self, student: Student, subnet: Architecture) -> Student:
        """A part of the student, fitted to the whole of it."""
        part, places = subnet.within(student.subnet), [*self.shapes.full.units()]
        token_weights = self._ordering.token_weights[[*map(places.index, student.subnet.units())]]
        token_weights = at_resolution(token_weights, self.source, student.subnet.resolution)
        (model,) = refitted(student.model, [part], self._calibration, token_weights)
        return Student(subnet, model, student.is_trained)

    def rescaled(self, student: Student, subnet: Architecture) -> Student | None:
        """The student as that subnet, if only their resolutions differ."""
        return None

    def prepare_for_training(self, student: Student) -> None:
        """Changes a fit in ways that pay only once it is trained."""

    def _fitted(
        self, subnets: Sequence[Architecture], batches: Sequence[Batch], token_weights: torch.Tensor
    ) -> list[Student]:
        with rounding_products() if self.in_bf16 else nullcontext():
            models = refitted(self.source, subnets, batches, token_weights, self.in_bf16)
        return [*map(Student, subnets, models)]

    def _found_ordering(self, batches: Iterable[Batch]) -> Ordering:
        return find_ordering(self.source, batches)

    def _balanced(self, examples: TransferSet, tokens: float) -> list[int]:
        """Rows of so many tokens, in which the source's rare classes have their share."""
        count = min(examples.rows_in(tokens), len(examples))
        if not 0 < len(self.source.class_names) <= _MOST_BALANCED_CLASSES:
            return [*range(count)]
        surveyed = min(self.tokens("surveying"), 2 * tokens) + tokens
        batches: list[Batch] = examples.batches(surveyed, 2 * BATCH_TOKENS)
        classes = predicted_classes(self.source, batches)
        return rarest_first(classes)[:count]


def distinct(ladders: Sequence[Ladder], costs: SublayerCosts, budget: float) -> list[Ladder]:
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
