"""The Kronecker-factored curvature of a model's outputs in each sublayer's last projection.

An error E in that projection moves the outputs by about tr(E H Eᵀ G), where H is the covariance of
the projection's inputs, and G that of the gradients at its output.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..models.layers.captured import CapturedOutputs
from ..models.supernet import Supernet
from ..types import Batch
from .probing import SublayerActivations, probed
from .regression import Covariance

_TEMPERATURE = 2.0  # a fine-tuned classifier is so sure that few texts would count at 1


class Curvature:
    """The two Kronecker factors (K-FAC) of one sublayer: H of its `inputs`, G of `gradients`."""

    def __init__(self, projection: Tensor, has_bias: bool) -> None:
        hidden, width = projection.shape
        self.inputs = Covariance(projection, width, is_centred=has_bias)
        self.gradients = projection.new_zeros(hidden, hidden)

    def add(self, inner: Tensor, gradient: Tensor, token_weights: Tensor) -> None:
        self.inputs.add(inner, token_weights)
        self.gradients.addmm_(gradient.T, gradient)


class Sensitivity(NamedTuple):
    """What a batch shows of one sublayer."""

    activations: SublayerActivations
    gradient: Tensor  # at its output
    token_weights: Tensor


def sensitivities(model: Supernet, batches: Iterable[Batch]) -> Iterator[list[Sensitivity]]:
    """Yields, for each batch, the sensitivities of the sublayers that run."""
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        with probed(model) as seen, torch.enable_grad():
            loss = _random_projection(model, batch, generator)
            gradients = torch.autograd.grad(loss, [sublayer.change for sublayer in seen])
        seen = [SublayerActivations(*(x.detach() for x in sublayer)) for sublayer in seen]
        weights = map(partial(_token_weights, pre_norm=model.pre_norm), seen, gradients)
        yield [*map(Sensitivity, seen, gradients, weights)]


def token_weights(model: Supernet, batches: Sequence[Batch]) -> Tensor:
    """How much each token counts in each sublayer, as [sublayers, tokens]."""
    return joined_weights(
        [[x.token_weights for x in some] for some in sensitivities(model, batches)]
    )


def weights_by_position(measured: Tensor, positions: Tensor, new_positions: Tensor) -> Tensor:
    """Token weights for text that has had no backward pass: the mean of those `measured` at about
    the same position. The first tokens, on which attention rests, count far more than the rest."""
    spans, new_spans = ((x + 1).log2().long() for x in (positions, new_positions))
    counts = spans.bincount()
    means = measured.new_zeros(len(measured), len(counts)).index_add_(1, spans, measured) / counts
    return means[:, new_spans.clamp(max=len(counts) - 1)]


def joined_weights(batches: Sequence[Sequence[Tensor]]) -> Tensor:
    """Joins each sublayer's weights into a row. Those of a stack with fewer tokens end in zeros."""
    return pad_sequence([*map(torch.cat, zip(*batches, strict=True))], batch_first=True)


def _token_weights(seen: SublayerActivations, gradient: Tensor, pre_norm: bool) -> Tensor:
    """The root of each token's exact weight, which would leave too few tokens that count. A
    pre-norm stream is read through norms, so there an error counts relative to its size."""
    weights = gradient.norm(dim=1)
    if pre_norm:
        weights /= (seen.stream + seen.change).norm(dim=1).clamp(min=1e-12)
    return weights


def _random_projection(model: Supernet, batch: Batch, generator: torch.Generator) -> Tensor:
    """A number whose gradient has the outputs' Fisher information as its covariance. For a language
    model that is its loss; the others need no labels."""
    captured, options = CapturedOutputs(), model.scoring_options(batch)
    out = model(**batch, subnet=model.full_subnet, captured=captured, **options)
    if model.is_language_model:
        return out.loss * model.count_targets(batch).sum()
    terms = []
    for values, used in captured.outputs:
        direction = torch.randn(values.shape, generator=generator).sign().to(values)
        if values.dim() == 2:
            probabilities = (values.detach() / _TEMPERATURE).softmax(1)
            direction *= probabilities.sqrt()
            direction -= probabilities * direction.sum(1, keepdim=True)
        moves = values * direction
        terms.append((moves if used is None else moves[used]).sum())
    return torch.stack(terms).sum()
