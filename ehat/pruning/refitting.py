"""Fits extracted subnets to their supernet by ridge least squares, with forward passes alone."""

import math
from collections.abc import Sequence
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.heads.causal_lm import SupernetForCausalLM
from ..models.heads.images import ImageSupernet
from ..models.layers.parts import Weights
from ..models.supernet import Supernet
from ..progress_bars import bar
from ..spaces import Architecture
from ..spaces.architecture import Place
from ..types import Batch
from .merging import merged_ffns, neuron_slots
from .part_fits import before_gains, before_norm, fit_norm, fit_output_norm, fit_readers, rescaled
from .regression import regression
from .stream import Stream

Model = TypeVar("Model", bound=Supernet)


class _Student:
    """A subnet, whose stream follows the supernet's."""

    def __init__(self, supernet: Supernet, subnet: Architecture) -> None:
        self._supernet = supernet
        self.model = supernet.extract(subnet, shares_embedding=True).eval()
        self.places = dict(zip(subnet.units(), self.model.full_subnet.units(), strict=True))

    def enter_stack(self, batches: Sequence[Batch], stack: int, in_bf16: bool) -> None:
        """A decoder's stream attends to the encoder as that has been fitted."""
        self.stream, self.has_begun = Stream(self.model, batches, stack, in_bf16=in_bf16), False

    def begin(
        self, place: Place, wanted: list[Tensor], sums: list[Tensor], token_weights: list[Tensor]
    ) -> None:
        """Fits what the supernet's sublayer at this place reads. `end` fits what it writes."""
        self._place = self.places[place]
        self._block = block = self.model.stacks[place.stack].blocks[self._place.layer]
        self._all_weights, self._sums, self.has_begun = block.weights(), sums, True
        self._weights, self._stands_for_more = self._all_weights[place.sublayer], False
        seen, self._slots = self.stream.enter(self._place, self._all_weights), {}
        is_ffn = place.sublayer == len(self._all_weights) - 1
        # Where each FFN ends in a norm, nothing tells how loud one's neurons are in another.
        if is_ffn and self._weights.output_norm is None:
            ffns = merged_ffns(place, self._supernet.full_subnet.units(), self.places)
            self._slots = neuron_slots(ffns, block.units[-1])
            self._take_neurons(place, wanted, token_weights)
            return
        count = 1 if place.sublayer and not is_ffn else -1  # or keys and values read the source
        readers = self._weights.matrices[:count], self._whole(place).matrices[:count]
        fit_readers(*readers, seen, wanted, token_weights)

    def stand_in_for(self, place: Place, wanted: list[Tensor], token_weights: list[Tensor]) -> None:
        """Notes that the supernet's next sublayer is dropped, and what that one reads."""
        self._stands_for_more = True
        if len(self._slots.get(place, ())):
            self._take_neurons(place, wanted, token_weights)

    def _whole(self, place: Place) -> Weights:
        block = self._supernet.stacks[place.stack].blocks[place.layer]
        groups = () if place.sublayer else (self._block.units[0], self._block.group_size)
        return block.weights(*groups)[place.sublayer]

    def _take_neurons(
        self, place: Place, wanted: list[Tensor], token_weights: list[Tensor]
    ) -> None:
        """Copies the first neurons of the supernet's FFN, which now read the subnet's stream."""
        weights, whole = self._weights, self._whole(place)
        slots = self._slots[place].to(self.model.device)
        readers = [matrix[slots] for matrix in weights.matrices[:-1]]
        fit_readers(readers, whole.matrices[:-1], self.stream.seen, wanted, token_weights)
        for matrix, reader in zip(weights.matrices[:-1], readers, strict=True):
            matrix[slots] = reader
        for bias, whole_bias in zip(weights.biases[:-1], whole.biases[:-1], strict=True):
            if bias is not None and whole_bias is not None:
                bias[slots] = whole_bias[: len(slots)]
        writer = weights.matrices[-1]
        columns = whole.matrices[-1][: len(writer), : len(slots)]
        if self._stands_for_more and weights.scale is not None and whole.scale is not None:
            columns = rescaled(columns, whole.scale, weights.scale)
        writer[:, slots] = columns

    def end(self, wanted: list[Tensor], token_weights: list[Tensor]) -> None:
        """Fits what the sublayer writes. `wanted` is the supernet's stream after all the sublayers
        that this one stands for. Where a norm follows, the projection is fitted to the sum that
        the norm would turn into that."""
        stream, weights, pre_norm = self.stream, self._weights, self.model.pre_norm
        matrix, bias = weights.matrices[-1], weights.biases[-1]
        if self._stands_for_more and not pre_norm:
            self._sums = before_norm(weights.norm, self._sums, wanted, token_weights)
        stream.bind(self._place, self._all_weights)
        inners, totals = stream.widen(), stream.project()
        rows = zip(wanted if pre_norm else self._sums, totals, stream.changes, strict=True)
        errors = [
            before_gains(goal[:, : len(matrix)] - total, change, weights)
            for goal, total, change in rows
        ]
        matrix_change, bias_change = regression(inners, errors, token_weights, bias is not None)
        matrix += matrix_change
        if bias is not None:
            bias += bias_change
        stream.bind(self._place, self._all_weights)
        sums = stream.project()
        if not pre_norm:
            fit_norm(weights.norm, sums, wanted, token_weights)
        elif weights.output_norm is not None:
            fit_output_norm(weights.output_norm, stream.changes, sums, wanted, token_weights)
            stream.bind(self._place, self._all_weights)
        stream.leave()
        self._block.table.write(self._block, self._all_weights, self._block.units[0])


def at_resolution(
    token_weights: Tensor, model: Supernet, resolution: int | None, measured_at: int | None = None
) -> Tensor:
    """Token weights for another grid of an image's patches. None is the model's own resolution."""
    if not isinstance(model, ImageSupernet):
        return token_weights
    before, after = (math.isqrt(model.backbone.length_at(x) - 1) for x in (measured_at, resolution))
    first, patches = token_weights.unflatten(1, (-1, 1 + before**2)).tensor_split([1], 2)
    patches = F.adaptive_avg_pool2d(patches.unflatten(2, (before, before)), after)
    return torch.cat([first, patches.flatten(2) * (before / after) ** 2], 2).flatten(1)


@torch.no_grad()
def refitted(
    supernet: Model,
    subnets: Sequence[Architecture],
    batches: Sequence[Batch],
    token_weights: Tensor,
    in_bf16: bool = False,
) -> list[Model]:
    """Extracts the subnets, and draws each one's stream to the full model's, sublayer by sublayer.
    So a sublayer makes up for what was cut before it, and for the dropped ones that follow.

    `token_weights` has a row for each sublayer, which begins with the batches' tokens. Subnets of
    an image model share one resolution, at which the full model runs too.
    """
    token_weights = at_resolution(token_weights, supernet, subnets[0].resolution)
    students = [_Student(supernet, subnet) for subnet in subnets]
    places = [*supernet.full_subnet.units()]
    for number, place in enumerate(bar("Refitting", places)):
        if not number or place.stack != places[number - 1].stack:
            teacher = Stream(supernet, batches, place.stack, subnets[0].resolution, in_bf16)
            rows = [len(x) for x in teacher.x]
            for student in students:
                student.enter_stack(batches, place.stack, in_bf16)
        counts = [*token_weights[number, : sum(rows)].to(supernet.device).split(rows)]
        wanted = teacher.enter(place)
        teacher.widen()
        sums = teacher.project()
        teacher.leave()
        following = next((x for x in places[number + 1 :] if x.stack == place.stack), None)
        for student in students:
            if place in student.places:
                student.begin(place, wanted, sums, counts)
            elif student.has_begun:
                student.stand_in_for(place, wanted, counts)
            if student.has_begun and (following is None or following in student.places):
                student.end(teacher.x, counts)
    for student in students:
        if isinstance(student.model, SupernetForCausalLM) and not student.model.is_tied:
            tables = [student.model.output_weight], [cast(Tensor, supernet.output_weight)]
            fit_readers(*tables, student.stream.finished(), teacher.finished(), counts)
    return [cast(Model, student.model) for student in students]
