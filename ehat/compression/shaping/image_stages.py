"""The stages for an image model, which loses far less to a lower resolution than to a cut."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ...models.heads.images import ImageSupernet
from ...models.supernet import Supernet
from ...pruning.ordering import Ordering, find_ordering
from ...pruning.refitting import at_resolution
from ...spaces import Architecture, Subnet
from ...types import Batch
from .costs import SublayerCosts
from .shapes import Ladder
from .single_stack_stages import SingleStackStages
from .stages import Student

_NEAR = 0.88  # of a budget: a resolution that uses so much of it needs no rival
_DOUBT = 0.97  # a shape that seems to cost a budget over this may still be measured within it
_SHARP, _COARSE = 0.6, 0.5  # of the source's side: below these, mild and deep cuts may pay
_MOST_ORDERED_TOKENS = 40_000  # more than of text, since an image's patches are much alike
_SHARPENING, _HARMLESS = 0.8, 1.1  # its strength, and the growth of the divergence that it may cost
_SOFTENINGS = 0.0, 0.25, 0.5, 0.75, 1.0  # powers of the share of the side that is left


@dataclass
class _CuttingStages(SingleStackStages):
    """Orders at a cut's resolution, where the same time reads several times as many images."""

    source: ImageSupernet
    resolution: int | None

    def tokens(self, stage: str, times: int = 1) -> float:
        if stage != "ordering":
            return super().tokens(stage, times)
        length_at = self.source.backbone.length_at
        tokens = min(self._affordable_tokens(stage, times), _MOST_ORDERED_TOKENS)
        return tokens * length_at(None) / length_at(self.resolution)

    def _found_ordering(self, batches: Iterable[Batch]) -> Ordering:
        uncut = self.shapes.at(self.resolution).uncut
        found = find_ordering(self.source.extract(uncut, shares_embedding=True), batches)
        token_weights = at_resolution(found.token_weights, self.source, None, self.resolution)
        return found._replace(token_weights=token_weights)


class ImageStages(SingleStackStages):
    """Lowers the resolution first. Ordering takes minutes, so it waits until a cut is wanted, and
    then works on a copy: a student with all the weights always has them in the source's order."""

    source: ImageSupernet
    _ordered: _CuttingStages | None = None

    def tokens(self, stage: str, times: int = 1) -> float:
        """An image has many tokens but one answer, and a few answers would choose by chance."""
        return super().tokens(stage, times) * (2 if stage == "validating" else 1)

    def order(self) -> None:
        pass

    def _cutting(self, resolution: int | None) -> _CuttingStages:
        """The first cut's ordering serves those of every resolution."""
        if self._ordered is None:
            self._ordered = stages = _CuttingStages(
                copy.deepcopy(self.source),
                self.training,
                self.validation,
                self.shapes,
                self.state,
                self.effort,
                resolution,
            )
            stages.pace, stages.divergence = self.pace, self.divergence
            self._soften(stages.source, None, resolution)
            stages.order()
        return self._ordered

    def ladders(self, costs: SublayerCosts, budget: float, any_shape: bool) -> list[Ladder]:
        """The sharpest uncut shape within the budget. Unless it is good enough, its rival is the
        next resolution up, a little narrower. A coarse one meets deep cuts at two sharper ones."""
        shapes, own = self.shapes, self.shapes.resolutions[-1] or 0
        if not shapes.is_small_enough(shapes.at(shapes.resolutions[0]).uncut):
            return self._cuts(
                self._sharpest(costs, 2 * budget).resolution, costs, budget, any_shape
            )
        uncut = self._sharpest(costs, budget / _DOUBT)
        ladder, side = self._downwards(costs, uncut, any_shape), uncut.resolution or 0
        sharper = [other for other in shapes.resolutions if other and other > side]
        if not sharper or (side >= _SHARP * own and costs.of(uncut) >= _NEAR * budget):
            return [ladder]
        if side >= _COARSE * own:
            return [ladder, self.ladder_below(costs, shapes.at(sharper[0]).uncut, any_shape)]
        sides = dict.fromkeys([sharper[0], sharper[len(sharper) // 3]])
        return [
            ladder,
            *(x for s in sides for x in self._cuts(s, costs, budget, any_shape)),
        ]

    def rivals(self, costs: SublayerCosts) -> list[Ladder]:
        return []

    def fallbacks(self, costs: SublayerCosts, settled: Architecture) -> list[Ladder]:
        """All the weights, at a lower resolution than a cut's. Some models bear no cut."""
        lowest = self.shapes.at(self.shapes.resolutions[0]).uncut
        if self._is_uncut(settled) or not self.shapes.is_small_enough(lowest):
            return []
        return [lambda budget: self._sharpest(costs, budget, below=settled.resolution)]

    def ladder_below(self, costs: SublayerCosts, subnet: Architecture, any_shape: bool) -> Ladder:
        return self._cutting(subnet.resolution).ladder_below(costs, subnet, any_shape)

    def untried_ladder(self, costs: SublayerCosts, any_shape: bool) -> Ladder:
        return lambda budget: self._sharpest(costs, budget)

    def fits(self, subnets: Sequence[Architecture], stage: str | None = None) -> list[Student]:
        """Cuts are fitted to the whole model at their own resolution. An uncut one needs no fit."""
        students = dict[Architecture, Student]()
        for subnet in filter(self._is_uncut, subnets):
            students[subnet] = Student(subnet, self.source.extract(subnet, shares_embedding=True))
            self._soften(students[subnet].model, None, subnet.resolution)
        for side in {subnet.resolution for subnet in subnets if subnet not in students}:
            cuts = [x for x in subnets if x.resolution == side and x not in students]
            cutting = self._cutting(side)
            for student in cutting.fits(cuts, stage):
                self._soften(student.model, cutting.resolution, side)
                students[student.subnet] = student
        return [students[subnet] for subnet in subnets]

    def narrowed(self, student: Student, subnet: Architecture) -> Student:
        cutting = self._cutting(subnet.resolution)
        if self._is_uncut(student.subnet):
            cutting.reordering.apply(student.model)
        return cutting.narrowed(student, subnet)

    def rescaled(self, student: Student, subnet: Architecture) -> Student | None:
        if not (self._is_uncut(student.subnet) and self._is_uncut(subnet)):
            return None
        model = student.model.extract(subnet, shares_embedding=True)
        self._soften(model, student.subnet.resolution, subnet.resolution)
        return Student(subnet, model, is_trained=True)

    def prepare_for_training(self, student: Student) -> None:
        """Gives back the fine texture that bilinear scaling dulls, which training is slow to do by
        itself. After bicubic scaling, that gained nothing."""
        model, source = student.model, self.source
        assert isinstance(model, ImageSupernet)
        is_scaled = model.backbone.resolution < source.backbone.resolution
        if not is_scaled or source.family.resampling != "bilinear":
            return
        projection, before = model.backbone.patches.projection, self.divergence(model)
        weights = copy.deepcopy(projection.state_dict())
        projection.sharpen(_SHARPENING)
        if self.divergence(model) > _HARMLESS * before:
            projection.load_state_dict(weights)

    def _soften(self, model: Supernet, before: int | None, after: int | None) -> None:
        """Adapts attention that suits one resolution to another. None is the source's."""
        own = self.source.backbone.resolution
        if (share := (after or own) / (before or own)) != 1:
            _scale_queries(model, share**self._softening)

    @cached_property
    def _softening(self) -> float:
        """Attention over fewer patches has less entropy than the model was trained with. This is
        the power that makes up for it best, which is 0 for a model that knows many resolutions."""
        own, sides = self.source.backbone.resolution, self.shapes.resolutions
        side, tried = sides[len(sides) // 2] or own, dict[float, float]()
        model = self.source.extract(self.shapes.at(side).uncut, shares_embedding=True)
        for power in _SOFTENINGS:
            _scale_queries(model, (side / own) ** (power - max(tried, default=0)))
            tried[power] = self.divergence(model)
            if tried[power] > min(tried.values()):
                break
        return min(tried, key=tried.__getitem__)

    def _is_uncut(self, subnet: Architecture) -> bool:
        return subnet == self.shapes.at(subnet.resolution).uncut

    def _sharpest(self, costs: SublayerCosts, budget: float, below: int | None = None) -> Subnet:
        """The uncut shape of the highest resolution within the budget, or else of the lowest."""
        uncut = [self.shapes.at(side).uncut for side in reversed(self.shapes.resolutions)]
        allowed = (x for x in uncut if not below or (x.resolution or 0) < below)
        return next((subnet for subnet in allowed if costs.of(subnet) <= budget), uncut[-1])

    def _downwards(self, costs: SublayerCosts, uncut: Subnet, any_shape: bool) -> Ladder:
        """The uncut shape wherever it may be within a budget, and below that its parts."""

        def ladder(budget: float) -> Architecture:
            if _DOUBT**2 * costs.of(uncut) <= budget and self.shapes.is_small_enough(uncut):
                return uncut
            return self.ladder_below(costs, uncut, any_shape)(budget / _DOUBT**2)

        return ladder

    def _cuts(
        self, side: int | None, costs: SublayerCosts, budget: float, any_shape: bool
    ) -> list[Ladder]:
        stages = copy.copy(self._cutting(side))
        stages.shapes = self.shapes.at(side)
        return stages.ladders(costs, budget, any_shape)


@torch.no_grad()
def _scale_queries(model: Supernet, factor: float) -> None:
    for block in model.blocks():
        attention, *_ = weights = block.weights()
        for part in attention.matrices[0], attention.biases[0]:
            if part is not None:
                part.mul_(factor)
        block.table.write(block, weights, block.units[0])
