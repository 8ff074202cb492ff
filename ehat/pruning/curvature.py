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

_TEMPERATURE = 2.0  # a fine-tuned classifier is so sure that few texts would count at 1
# The ridge on each input, as shares of its energy and of the median input's. Each is a constant,
# and a factor of the inputs for each token. The second holds still the weights of neurons that are
# seldom active, about which a short text says little.
_RELATIVE_RIDGE, _EVEN_RIDGE = (0.02, 0.15), (0.02, 0.15)
_GRAM_BLOCK = 512


class Covariance:
    """The running covariance of weighted rows, and between them and any targets that they have."""

    def __init__(self, like: Tensor, width: int, is_centred: bool, target_width: int = 0) -> None:
        self._gram, self._cross = like.new_zeros(width, width), like.new_zeros(width, target_width)
        self._sum, self._target_sum = like.new_zeros(width), like.new_zeros(target_width)
        self._is_centred, self._weight, self._squared_weight = is_centred, 1e-30, 0.0

    def add(self, rows: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        used = weights > 0  # a classifier reads one row of each text in its last layer
        rows, weights = rows[used], weights[used]
        weighted = rows * weights[:, None]
        for start in range(0, rows.size(1), _GRAM_BLOCK):  # the lower half, which mirrors the other
            end = start + _GRAM_BLOCK
            self._gram[start:end, :end] += weighted[:, start:end].T @ rows[:, :end]
        self._sum += weighted.sum(0)
        self._weight += float(weights.sum())
        self._squared_weight += float(weights.double().square().sum())
        if targets is not None:
            self._cross.addmm_(weighted.T, targets[used])
            self._target_sum += weights @ targets[used]

    def damped(self) -> Tensor:
        """The covariance with a ridge, which grows where few tokens carry most of the weight."""
        mean, lower = self._mean(self._sum), self._gram.tril() / self._weight
        covariance = (lower + lower.tril(-1).T).addr_(mean, mean, alpha=-1)
        energy = covariance.diagonal().clamp_(min=0)
        scarcity = len(energy) * self._squared_weight / self._weight**2
        relative, even = (base + slope * scarcity for base, slope in (_RELATIVE_RIDGE, _EVEN_RIDGE))
        rounding = 1e-4 * mean.square() + 1e-6 * energy.mean() + 1e-20  # which centring leaves
        energy += relative * energy + even * energy.median() + rounding
        return covariance

    def regression(self) -> tuple[Tensor, Tensor]:
        """The matrix [targets, inputs] and the bias that predict the targets best."""
        mean, target_mean = self._mean(self._sum), self._mean(self._target_sum)
        cross = self._cross / self._weight - mean[:, None] * target_mean
        matrix = torch.cholesky_solve(cross, torch.linalg.cholesky(self.damped())).T
        return matrix, target_mean - matrix @ mean

    def _mean(self, total: Tensor) -> Tensor:
        return total / self._weight if self._is_centred else torch.zeros_like(total)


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
