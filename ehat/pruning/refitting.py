"""Fits extracted subnets to their supernet by ridge least squares, with forward passes alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.heads.causal_lm import SupernetForCausalLM
from ..models.heads.images import ImageSupernet
from ..models.layers.parts import OffsetRMSNorm, Weights
from ..models.layers.sizes import Sizes
from ..models.supernet import Supernet
from ..progress_bars import bar
from ..spaces import Architecture, Subnet
from ..spaces.architecture import Place
from ..types import Batch
from .merging import merged_ffns, neuron_slots
from .probing import first_input
from .regression import regression

Model = TypeVar("Model", bound=Supernet)
_LEAST_GAIN, _LEAST_NORM_GAIN = 0.05, 0.3  # of the mean


class _Stream:
    """A model's residual stream for each batch, which advances one sublayer at a time."""

    def __init__(
        self, model: Supernet, batches: Sequence[Batch], stack: int, resolution: int | None = None
    ) -> None:
        self._stack, self._pre_norm, whole = model.stacks[stack], model.pre_norm, model.full_subnet
        whole = replace(whole, resolution=resolution) if isinstance(whole, Subnet) else whole
        sizes = model.sizes_of(whole, with_dropout=False)
        self._sizes = sizes if isinstance(sizes, Sizes) else sizes[stack]
        self._inputs = [first_input(model, batch, sizes, stack) for batch in batches]
        self.x, self._is_past_first_layer = [x for x, _, _ in self._inputs], False

    def _leave_first_layer(self) -> None:
        steps = (tokens.after_first_layer for _, tokens, _ in self._inputs)
        self.x = [step(x) if step else x for step, x in zip(steps, self.x, strict=True)]
        self._is_past_first_layer = True

    def enter(self, place: Place, weights: list[Weights] | None = None) -> list[Tensor]:
        """Begins the sublayer at this place, and returns what it reads."""
        if place.layer and not self._is_past_first_layer:
            self._leave_first_layer()
        self.bind(place, weights)
        self.seen = [sub.norm_before(x) for sub, x in zip(self._sublayers, self.x, strict=True)]
        return self.seen

    def bind(self, place: Place, weights: list[Weights] | None) -> None:
        """Reads the sublayer's weights, of which it may hold copies."""
        block, size = self._stack.blocks[place.layer], self._sizes.layers[place.layer]
        number = sum(map(bool, block.units[: place.sublayer]))  # among those that run
        self._sublayers = [
            block.sublayers(size, tokens, extras._replace(weights=weights))[number]
            for _, tokens, extras in self._inputs
        ]

    def widen(self) -> list[Tensor]:
        """What its last projection reads."""
        self._inners = [sub.inner(x) for sub, x in zip(self._sublayers, self.seen, strict=True)]
        return self._inners

    def project(self) -> list[Tensor]:
        """The stream with the sublayer's change, before any norm of that sum."""
        self.changes = [sub.out(x) for sub, x in zip(self._sublayers, self._inners, strict=True)]
        if self._pre_norm:
            return self._added()
        return [x + change for x, change in zip(self.x, self.changes, strict=True)]

    def leave(self) -> None:
        self.x = self._added()
        del self._inners, self.changes, self.seen

    def _added(self) -> list[Tensor]:
        parts = zip(self._sublayers, self.x, self.changes, strict=True)
        return [sublayer.add(x, change) for sublayer, x, change in parts]

    def finished(self) -> list[Tensor]:
        return [self._stack.finish(x, self._sizes.hidden_size) for x in self.x]


class _Student:
    """A subnet, whose stream follows the supernet's."""

    def __init__(self, supernet: Supernet, subnet: Architecture) -> None:
        self._supernet = supernet
        self.model = supernet.extract(subnet, shares_embedding=True).eval()
        self.places = dict(zip(subnet.units(), self.model.full_subnet.units(), strict=True))

    def enter_stack(self, batches: Sequence[Batch], stack: int) -> None:
        """A decoder's stream attends to the encoder as that has been fitted."""
        self.stream, self.has_begun = _Stream(self.model, batches, stack), False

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
        _fit_readers(*readers, seen, wanted, token_weights)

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
        _fit_readers(readers, whole.matrices[:-1], self.stream.seen, wanted, token_weights)
        for matrix, reader in zip(weights.matrices[:-1], readers, strict=True):
            matrix[slots] = reader
        for bias, whole_bias in zip(weights.biases[:-1], whole.biases[:-1], strict=True):
            if bias is not None and whole_bias is not None:
                bias[slots] = whole_bias[: len(slots)]
        writer = weights.matrices[-1]
        columns = whole.matrices[-1][: len(writer), : len(slots)]
        if self._stands_for_more and weights.scale is not None and whole.scale is not None:
            columns = columns * (whole.scale * _inverse(weights.scale, _LEAST_GAIN))[:, None]
        writer[:, slots] = columns

    def end(self, wanted: list[Tensor], token_weights: list[Tensor]) -> None:
        """Fits what the sublayer writes. `wanted` is the supernet's stream after all the sublayers
        that this one stands for. Where a norm follows, the projection is fitted to the sum that
        the norm would turn into that."""
        stream, weights, pre_norm = self.stream, self._weights, self.model.pre_norm
        matrix, bias = weights.matrices[-1], weights.biases[-1]
        if self._stands_for_more and not pre_norm:
            self._sums = _before_norm(weights.norm, self._sums, wanted, token_weights)
        stream.bind(self._place, self._all_weights)
        inners, totals = stream.widen(), stream.project()
        rows = zip(wanted if pre_norm else self._sums, totals, stream.changes, strict=True)
        errors = [
            _before_gains(goal[:, : len(matrix)] - total, change, weights)
            for goal, total, change in rows
        ]
        matrix_change, bias_change = regression(inners, errors, token_weights, bias is not None)
        matrix += matrix_change
        if bias is not None:
            bias += bias_change
        stream.bind(self._place, self._all_weights)
        sums = stream.project()
        if not pre_norm:
            _fit_norm(weights.norm, sums, wanted, token_weights)
        elif weights.output_norm is not None:
            _fit_output_norm(weights.output_norm, stream.changes, sums, wanted, token_weights)
            stream.bind(self._place, self._all_weights)
        stream.leave()
        self._block.table.write(self._block, self._all_weights, self._block.units[0])


def _before_gains(error: Tensor, change: Tensor, weights: Weights) -> Tensor:
    """An error in the stream as one in the last projection, which may pass a scale or a norm. A
    channel that those all but shut is left alone."""
    if (gain := weights.scale) is None and weights.output_norm is None:
        return error
    if gain is None:
        gain, error = weights.output_norm.gain, error * change.square().mean(1, keepdim=True).sqrt()
    return error * _inverse(gain, _LEAST_GAIN)


def _inverse(gain: Tensor, least: float) -> Tensor:
    """One over each gain, but less for those under the `least` share of the mean."""
    return gain / (gain.square() + (least * gain.abs().mean()) ** 2 + 1e-20)


def _before_norm(
    norm: nn.LayerNorm, sums: list[Tensor], wanted: list[Tensor], token_weights: list[Tensor]
) -> list[Tensor]:
    """Fits the norm to go from the sums to what is wanted, and moves them by what it misses."""
    width = len(norm.weight)
    sums = [x[:, :width] for x in sums]
    _fit_norm(norm, sums, wanted, token_weights)
    normed = (F.layer_norm(x, (width,), norm.weight, norm.bias, norm.eps) for x in sums)
    inverse = _inverse(norm.weight, _LEAST_NORM_GAIN)
    return [
        x + x.std(1, keepdim=True) * (goal[:, :width] - reached) * inverse
        for x, goal, reached in zip(sums, wanted, normed, strict=True)
    ]


def _fit_output_norm(
    norm: OffsetRMSNorm,
    changes: list[Tensor],
    sums: list[Tensor],
    wanted: list[Tensor],
    token_weights: list[Tensor],
) -> None:
    """Fits the gain of what a sublayer adds, by one regression for each channel."""
    counts, width = torch.cat(token_weights), len(norm.weight)
    x = F.rms_norm(torch.cat(changes), (width,), eps=norm.eps)
    error = torch.cat(wanted)[:, :width] - torch.cat(sums)
    norm.weight.add_(counts @ (x * error) / (counts @ (x.square() + 1e-3)).clamp(min=1e-30))


def _fit_readers(
    weights: Sequence[Tensor],
    wholes: Sequence[Tensor],
    seen: list[Tensor],
    wanted: list[Tensor],
    token_weights: list[Tensor],
) -> None:
    """Fits the matrices that read a norm, all by one map from the subnet's to the supernet's."""
    width, whole_width = seen[0].size(1), wanted[0].size(1)
    padded = (F.pad(x, (0, whole_width - width)) for x in seen)
    errors = [goal - x for x, goal in zip(padded, wanted, strict=True)]
    widening, _ = regression(seen, errors, token_weights, has_bias=False)
    widening += torch.eye(whole_width, width, device=widening.device)
    for weight, whole in zip(weights, wholes, strict=True):
        weight.copy_(whole[: len(weight)] @ widening)


def _fit_norm(
    norm: nn.LayerNorm, sums: list[Tensor], wanted: list[Tensor], token_weights: list[Tensor]
) -> None:
    """Fits a norm's gain and bias, by one regression for each channel."""
    counts = torch.cat(token_weights)
    if not counts.any():
        return
    counts, width = counts / counts.sum(), len(norm.weight)
    x = F.layer_norm(torch.cat(sums), (width,), eps=norm.eps)
    goal = torch.cat(wanted)[:, :width]
    mean, goal_mean = counts @ x, counts @ goal
    x -= mean
    error = goal - goal_mean - norm.weight * x
    norm.weight.add_(counts @ (x * error) / (counts @ x.square() + 1e-6))
    norm.bias.copy_(goal_mean - norm.weight * mean)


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
            teacher = _Stream(supernet, batches, place.stack, subnets[0].resolution)
            rows = [len(x) for x in teacher.x]
            for student in students:
                student.enter_stack(batches, place.stack)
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
            _fit_readers(*tables, student.stream.finished(), teacher.finished(), counts)
    return [cast(Model, student.model) for student in students]
