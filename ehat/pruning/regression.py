"""Weighted ridge regression, whose ridge grows where few tokens carry most of the weight."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# The ridge is a constant, and a slope times the inputs for each token.
_LEAST_RIDGE, FIT_SLOPE, ORDERING_SLOPE = 0.02, 0.6, 0.15
_GRAM_BLOCK = 256


class Covariance:
    """The running covariance of weighted rows."""

    def __init__(self, like: Tensor, width: int, is_centred: bool) -> None:
        self._gram, self._sum = like.new_zeros(width, width), like.new_zeros(width)
        self._is_centred, self._weight, self._squared_weight = is_centred, 1e-30, 0.0

    def add(self, rows: Tensor, weights: Tensor) -> None:
        rows, weights = _used(weights, rows, weights)
        _add_lower_gram(self._gram, rows * weights.sqrt()[:, None])
        self._sum += weights @ rows
        self._weight += float(weights.sum())
        self._squared_weight += float(weights.double().square().sum())

    def damped(self, slope: float) -> Tensor:
        """The covariance with its ridge."""
        mean, lower = self._is_centred * self._sum / self._weight, self._gram.tril() / self._weight
        covariance = (lower + lower.tril(-1).T).addr_(mean, mean, alpha=-1)
        energy = covariance.diagonal().clamp_(min=0)
        energy += _ridge(energy, mean, self._squared_weight / self._weight**2, slope)
        return covariance


def regression(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Sequence[Tensor], has_bias: bool
) -> tuple[Tensor, Tensor]:
    """The matrix [targets, inputs] and the bias that predict some batches of targets best."""
    total = max(sum(float(some.sum()) for some in weights), 1e-30)
    weights = [some / total for some in weights]
    mean, target_mean = (
        has_bias * torch.stack([*map(torch.matmul, weights, batches)]).sum(0)
        for batches in (inputs, targets)
    )
    if sum(int(some.count_nonzero()) for some in weights) < len(mean):
        matrix = _by_rows(torch.cat([*inputs]), torch.cat([*targets]), torch.cat(weights), mean)
    else:
        matrix = _by_columns(zip(inputs, targets, weights, strict=True), mean, has_bias)
    return matrix, target_mean - matrix @ mean


def _by_columns(
    batches: Iterable[tuple[Tensor, Tensor, Tensor]], mean: Tensor, has_bias: bool
) -> Tensor:
    """Solves the normal equations. Centred inputs need no centred targets."""
    covariance, cross = Covariance(mean, len(mean), has_bias), mean.new_zeros(())
    for inputs, targets, weights in batches:
        x, y, weights = _used(weights, inputs, targets, weights)
        covariance.add(x, weights)
        cross = torch.addmm(cross, (x - mean).mul_(weights[:, None]).T, y)
    return torch.cholesky_solve(cross, torch.linalg.cholesky(covariance.damped(FIT_SLOPE))).T


def _by_rows(inputs: Tensor, targets: Tensor, weights: Tensor, mean: Tensor) -> Tensor:
    """The same solution from the dual form, whose system is as large as the rows are many."""
    x, y, roots = _used(weights, inputs, targets, weights.sqrt()[:, None])
    x = (x - mean).mul_(roots)
    scale = _ridge(x.square().sum(0), mean, float(weights.square().sum()), FIT_SLOPE).rsqrt()
    x *= scale
    kernel = torch.eye(len(x), dtype=x.dtype, device=x.device)
    _add_lower_gram(kernel, x.T)
    return (torch.cholesky_solve(y * roots, torch.linalg.cholesky(kernel)).T @ x).mul_(scale)


def _used(weights: Tensor, *batches: Tensor) -> Sequence[Tensor]:
    """A classifier reads only one row of each text in its last layer."""
    return batches if (used := weights > 0).all() else [batch[used] for batch in batches]


def _add_lower_gram(gram: Tensor, rows: Tensor) -> None:
    for start in range(0, rows.size(1), _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        gram[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])


def _ridge(energy: Tensor, mean: Tensor, concentration: float, slope: float) -> Tensor:
    """A share of each input's energy, and of the median input's. The latter holds still the weights
    of neurons that are seldom active, about which a short text says little. The `concentration` is
    one over the effective number of tokens."""
    share = _LEAST_RIDGE + slope * len(energy) * concentration
    rounding = 1e-4 * mean.square() + 1e-6 * energy.mean() + 1e-20  # which centring leaves
    return share * (energy + energy.median()) + rounding
