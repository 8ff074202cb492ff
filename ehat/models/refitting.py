"""Fits an extracted subnet to its supernet by ridge least squares, with forward passes alone."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bars import bar
from ..spaces import Subnet
from ..types import Batch
from .heads.causal_lm import SupernetForCausalLM
from .inputs import Inputs
from .packing import Tokens
from .parts import Weights
from .stack import StackSupernet

Model = TypeVar("Model", bound=StackSupernet)

_RIDGE = 0.02  # of each input's own energy, towards the weights that the subnet has
# With caution, in units of inputs per token. The second share is of the median input's energy. It
# holds still the weights of neurons that are seldom active, about which a short text says little.
_OWN_CAUTION, _EVEN_CAUTION = 0.3, 6


class _Streams:
    """A model's residual stream for each batch, which advances one sublayer at a time."""

    def __init__(self, model: StackSupernet, batches: Sequence[Batch]) -> None:
        self._body, self._sizes = model.body, model.sizes_of(model.full_subnet, False)
        self.x, self._tokens = list[Tensor](), list[Tokens]()
        for batch in batches:
            keys = "input_ids", "attention_mask", "token_type_ids"
            inputs = Inputs(*map(batch.get, keys))  # type: ignore[arg-type]
            x, packed, positions = self._body.entering(inputs, self._sizes, "all")
            self.x.append(x)
            tokens = Tokens(self._sizes.hidden_size, *packed.packing)
            self._tokens.append(self._body.placing(tokens, positions))

    def enter(self, layer: int, is_ffn: bool, weights: list[Weights] | None = None) -> list[Tensor]:
        """What that sublayer reads."""
        block, size = self._body.blocks[layer], self._sizes.layers[layer]
        self._sublayers = [
            block.sublayers(size, tokens, weights=weights)[is_ffn] for tokens in self._tokens
        ]
        self._seen = [own.norm_before(x) for own, x in zip(self._sublayers, self.x, strict=True)]
        return self._seen

    def widen(self) -> list[Tensor]:
        """What its last projection reads."""
        self._inners = [own.inner(x) for own, x in zip(self._sublayers, self._seen, strict=True)]
        return self._inners

    def sums(self) -> list[Tensor]:
        """The stream with the sublayer's change, before any norm that follows."""
        self._changes = [own.out(x) for own, x in zip(self._sublayers, self._inners, strict=True)]
        return [x + change for x, change in zip(self.x, self._changes, strict=True)]

    def leave(self) -> list[Tensor]:
        """Returns the `sums`."""
        sums = self.sums()
        parts = zip(self._sublayers, self.x, self._changes, strict=True)
        self.x = [own.add(x, change) for own, x, change in parts]
        return sums

    def finished(self) -> list[Tensor]:
        return [self._body.finish(x, self._sizes.hidden_size) for x in self.x]


def _solve(pairs: Iterable[tuple[Tensor, Tensor]], is_cautious: bool) -> Tensor:
    """A small matrix [inputs, outputs] that takes the first of each pair nearest to the second."""
    inputs, errors = next(pairs := iter(pairs))
    gram, cross, rows = inputs.T @ inputs, inputs.T @ errors, len(inputs)
    for inputs, errors in pairs:
        rows += len(inputs)
        gram.addmm_(inputs.T, inputs)
        cross.addmm_(inputs.T, errors)
    energy, scarcity = (gram := gram.double()).diagonal(), is_cautious * len(gram) / rows
    even = _RIDGE**2 * energy.mean() + _EVEN_CAUTION * scarcity * energy.median()
    energy += max(_RIDGE, _OWN_CAUTION * scarcity) * energy + even + 1e-30
    return torch.cholesky_solve(cross.double(), torch.linalg.cholesky(gram)).float()


def _fit_readers(
    weights: Sequence[Tensor],
    wholes: Sequence[Tensor],
    own: list[Tensor],
    wanted: list[Tensor],
    is_cautious: bool,
) -> None:
    """They all read one norm, so one map from the subnet's to the supernet's serves them all."""
    start = torch.eye(own[0].size(1), wanted[0].size(1), device=own[0].device)
    errors = (
        goal - F.pad(x, (0, goal.size(1) - x.size(1))) for x, goal in zip(own, wanted, strict=True)
    )
    widening = start + _solve(zip(own, errors, strict=True), is_cautious)
    for weight, whole in zip(weights, wholes, strict=True):
        weight.copy_(whole[: len(weight)] @ widening.T)


def _fit_writer(
    weights: Weights, own: _Streams, goals: Sequence[Tensor], is_cautious: bool
) -> None:
    """The stream is read through norms, so a token's error counts relative to its size."""
    matrix, bias, inners = weights.matrices[-1], weights.biases[-1], own.widen()
    scales = (1 / goal.norm(dim=1, keepdim=True).clamp(min=1e-12) for goal in goals)
    pairs = (
        (
            F.pad(inner, (0, int(bias is not None)), value=1) * scale,
            (goal[:, : len(matrix)] - x) * scale,
        )
        for inner, x, goal, scale in zip(inners, own.sums(), goals, scales, strict=True)
    )
    change = _solve(pairs, is_cautious)
    matrix += change[: matrix.size(1)].T
    if bias is not None:
        bias += change[-1]


@torch.no_grad()
def refitted(
    supernet: Model, subnet: Subnet, batches: Sequence[Batch], is_cautious: bool = False
) -> Model:
    """Sublayer by sublayer, the subnet's stream is drawn to the full model's. So each one makes up
    for what was cut before it, and a layer's FFN also for the dropped layers that follow.

    If it `is_cautious`, the ridge grows where there are few tokens for each weight to be fitted by.
    """
    model, sources = supernet.get_active_subnet(subnet).eval(), supernet.blocks()
    own, full = _Streams(model, batches), _Streams(supernet, batches)
    kept = [shape.layer for shape in subnet.layer_shapes()]

    def skip(layers: range) -> list[Tensor]:
        sums = []
        for layer in layers:
            for is_ffn in False, True:
                full.enter(layer, is_ffn)
                full.widen()
                sums = full.leave()
        return sums

    skip(range(kept[0]))
    ends = [*kept[1:], len(sources)]
    for number, block in enumerate(bar("Refitting", model.blocks())):
        layer, dropped, both = kept[number], range(kept[number] + 1, ends[number]), block.weights()
        wholes = sources[layer].weights(block.units[0], block.group_size)
        for is_ffn, weights, whole in zip((False, True), both, wholes, strict=True):
            seen, wanted = own.enter(number, is_ffn, both), full.enter(layer, is_ffn)
            _fit_readers(weights.matrices[:-1], whole.matrices[:-1], seen, wanted, is_cautious)
            full.widen()
            goals = full.leave()
            if is_ffn and dropped:
                goals = skip(dropped)
                if not supernet.family.pre_norm:  # the norm that the next layer is used to
                    theirs = sources[dropped[-1]].weights()[-1].norm.parameters()
                    for target, source in zip(weights.norm.parameters(), theirs, strict=True):
                        target.copy_(source[: len(target)])
            _fit_writer(weights, own, goals, is_cautious)
            own.leave()
        block.table.write(block, both, block.units[0])
    if isinstance(model, SupernetForCausalLM) and not model.is_tied:
        whole_table = cast(Tensor, supernet.output_weight)
        _fit_readers(
            [model.output_weight], [whole_table], own.finished(), full.finished(), is_cautious
        )
    return model


@torch.no_grad()
def put_back(fitted: StackSupernet, subnet: Subnet, supernet: StackSupernet) -> None:
    """Gives a subnet of full width and whole groups its fitted weights. The heads and neurons that
    it lacks start from adding nothing, since the fit has made up for them."""
    for own, block in zip(fitted.blocks(), supernet.blocks(subnet), strict=True):
        wholes = block.weights()
        for weights, whole in zip(own.weights(), wholes, strict=True):
            whole.matrices[-1].zero_()
            for source, target in zip(weights.tensors(), whole.tensors(), strict=True):
                target[tuple(map(slice, source.shape))] = source
        block.table.write(block, wholes, block.units[0])
    if isinstance(supernet, SupernetForCausalLM):
        supernet.output_weight.copy_(cast(Tensor, fitted.output_weight))
