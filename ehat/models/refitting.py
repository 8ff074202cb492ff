"""Fits an extracted subnet to its supernet by ridge least squares, with forward passes alone."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from ..spaces import Subnet
from ..types import Batch
from .heads.causal_lm import SupernetForCausalLM
from .packing import PackedBatch, Tokens
from .stack import StackSupernet
from .sublayers import Sublayer

_RIDGE = 0.02  # of each input's own energy, towards the weights that the subnet has


class _Streams:
    """A model's residual stream for each batch, which advances one sublayer at a time."""

    def __init__(self, model: StackSupernet, batches: Sequence[Batch]) -> None:
        self._body, self._sizes = model.body, model.sizes_of(model.full_subnet, False)
        self.x, self._tokens, width = list[Tensor](), list[Tokens](), self._sizes.hidden_size
        for batch in batches:
            packed = PackedBatch(
                batch["attention_mask"], "all", width, model.max_length, model.device
            )
            positions = packed.positions()
            self.x.append(self._body.embed(packed.take(batch["input_ids"]), positions, self._sizes))
            self._tokens.append(self._body.placing(Tokens(width, *packed.packing), positions))

    def sublayers(self, layer: int, is_ffn: bool) -> list[Sublayer]:
        block, size = self._body.blocks[layer], self._sizes.layers[layer]
        return [cast(Sublayer, block.sublayers(size, own)[2 * is_ffn]) for own in self._tokens]

    def seen(self, sublayers: Sequence[Sublayer]) -> list[Tensor]:
        return [own.norm_before(x) for own, x in zip(sublayers, self.x, strict=True)]

    def advance(self, layer: int, is_ffn: bool) -> None:
        pairs = zip(self.sublayers(layer, is_ffn), self.x, strict=True)
        self.x = [own.add(x, own.out(own.inner(own.norm_before(x)))) for own, x in pairs]

    def finished(self) -> list[Tensor]:
        return [self._body.finish(x, self._sizes.hidden_size) for x in self.x]


def _solve(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """A small matrix [inputs, outputs] that takes the first of each pair nearest to the second."""
    gram = cross = torch.zeros((), dtype=torch.float64)
    for inputs, errors in pairs:
        gram, cross = gram + (inputs.T @ inputs).double(), cross + (inputs.T @ errors).double()
    energy = gram.diagonal()
    energy += _RIDGE * (energy + _RIDGE * energy.mean()) + 1e-30
    return torch.linalg.solve(gram, cross).float()


def _fit_readers(
    weights: Sequence[Tensor], wholes: Sequence[Tensor], own: list[Tensor], wanted: list[Tensor]
) -> None:
    """They all read one norm, so one map from the subnet's to the supernet's serves them all."""
    start = torch.eye(own[0].size(1), wanted[0].size(1), device=own[0].device)
    widening = start + _solve((x, goal - x @ start) for x, goal in zip(own, wanted, strict=True))
    for weight, whole in zip(weights, wholes, strict=True):
        weight.copy_(whole[: len(weight)] @ widening.T)


@torch.no_grad()
def refitted(
    supernet: SupernetForCausalLM, subnet: Subnet, batches: Sequence[Batch]
) -> SupernetForCausalLM:
    """Sublayer by sublayer, the subnet's stream is drawn to the full model's. So each one makes up
    for what was cut before it, and a layer's FFN also for the dropped layers that follow."""
    model, width = supernet.get_active_subnet(subnet).eval(), subnet.hidden_size
    own, full = _Streams(model, batches), _Streams(supernet, batches)
    kept = [shape.layer for shape in subnet.layer_shapes()]

    def skip(first: int, end: int) -> None:
        for layer in range(first, end):
            full.advance(layer, False)
            full.advance(layer, True)

    skip(0, kept[0])
    ends = [*kept[1:], len(supernet.blocks())]
    for number, block in enumerate(tqdm(model.blocks(), "Refitting", leave=False, disable=None)):
        layer = kept[number]
        wholes = supernet.blocks()[layer].weights(block.units[0], block.group_size)
        for is_ffn, weights, whole in zip((False, True), block.weights(), wholes, strict=True):
            sublayers = own.sublayers(number, is_ffn)
            seen, wanted = own.seen(sublayers), full.seen(full.sublayers(layer, is_ffn))
            _fit_readers(weights.matrices[:-1], whole.matrices[:-1], seen, wanted)
            full.advance(layer, is_ffn)
            skip(layer + 1, ends[number] if is_ffn else 0)
            inners = [sublayer.inner(x) for sublayer, x in zip(sublayers, seen, strict=True)]
            # The stream is read through norms, so a token's error counts relative to its size.
            scales = (1 / goal.norm(dim=1, keepdim=True).clamp(min=1e-12) for goal in full.x)
            parts = zip(sublayers, inners, own.x, full.x, scales, strict=True)
            weights.matrices[-1] += _solve(
                (inner * scale, (goal[:, :width] - x - sublayer.out(inner)) * scale)
                for sublayer, inner, x, goal, scale in parts
            ).T
            own.x = [x + s.out(inner) for s, inner, x in zip(sublayers, inners, own.x, strict=True)]
    if not model.is_tied:
        _fit_readers(
            [model.output_weight], [supernet.output_weight], own.finished(), full.finished()
        )
    return model
