"""Predicts a subnet's latency from a profile."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.stats import spearmanr
from sklearn.metrics import mean_absolute_percentage_error, root_mean_squared_error
from sklearn.model_selection import KFold

from ..errors import InputError
from ..spaces import Architecture, Space
from ..spaces.listed import ListedSpace
from .profile_file import Profile
from .terms import terms_of
from .timing import rounded

MIN_ROWS, _FOLDS = 30, 10
_MOST_ERROR, _LEAST_CORRELATION = 0.15, 0.8


class Accuracy(NamedTuple):
    """A predictor's errors under k-fold cross-validation."""

    rmse_ms: float
    relative_error: float
    rank_correlation: float

    def __str__(self) -> str:
        return (
            f"held-out RMSE {rounded(self.rmse_ms)} ms, "
            f"mean relative error {self.relative_error:.1%}, "
            f"rank correlation {self.rank_correlation:.3f}"
        )


class Predictor:
    """A linear model of latency, or the measurements themselves if they cover the whole space."""

    def __init__(self, profile: Profile, space: Space | None) -> None:
        self._measured = dict(zip(profile.timings, profile.latencies, strict=False))
        is_small = space is not None and space.size <= len(self._measured)
        self.is_whole = is_small and all(subnet in self._measured for subnet in space or ())
        self.measured, terms = np.array(profile.latencies), np.array(profile.terms, float)
        self.held_out, self.accuracy = self.measured.copy(), None
        if self.is_whole:
            return
        if len(terms) < (needed := _rows_needed(terms, space)):
            raise InputError(
                f"{profile.path} has {len(terms)} rows, but a predictor needs {needed}, or the "
                f"whole space"
            )
        folds = KFold(min(_FOLDS, len(terms)), shuffle=True, random_state=0)
        for fitted, held in folds.split(terms):
            self.held_out[held] = terms[held] @ fit_costs(terms[fitted], self.measured[fitted])
        self._costs, pair = fit_costs(terms, self.measured), (self.measured, self.held_out)
        self.accuracy = Accuracy(
            rmse_ms=float(root_mean_squared_error(*pair)),
            relative_error=float(mean_absolute_percentage_error(*pair)),
            rank_correlation=float(np.nan_to_num(spearmanr(*pair)[0])),
        )

    def __call__(self, subnet: Architecture) -> float:
        return self._measured[subnet] if self.is_whole else float(terms_of(subnet) @ self._costs)

    def warnings(self) -> list[str]:
        _, error, correlation = self.accuracy or (0, 0, 1)  # measurements need no fit
        if error <= _MOST_ERROR and correlation >= _LEAST_CORRELATION:
            return []
        return [
            f"the latency predictor is poor, with {error:.0%} error and a rank correlation of "
            f"{correlation:.2f}, so a search on it may miss the best subnet; profile on a quiet "
            f"machine, or with more --repeats"
        ]


def _rows_needed(terms: np.ndarray, space: Space | None) -> int:
    """The rows that a fit needs. Listed subnets may differ in so few ways that two each will do."""
    if not isinstance(space, ListedSpace) or not len(terms):
        return MIN_ROWS
    both = np.concatenate([terms, np.array([*map(terms_of, space)], float)])
    both /= np.maximum(both.max(0), 1)
    profiled, ways = (int(np.linalg.matrix_rank(rows)) for rows in (both[: len(terms)], both))
    return min(2 * ways, MIN_ROWS) if profiled == ways else MIN_ROWS


def fit_costs(terms: np.ndarray, latencies: np.ndarray) -> np.ndarray:
    """Fits costs for the least mean relative error, by iteratively reweighted NNLS. That shrugs off
    a disturbed measurement, and with no cost below 0, no subnet is faster than a part of it."""
    shares = terms / latencies[:, None]
    scales, weights = np.maximum(shares.mean(0), 1e-12), np.ones(len(terms))
    for _ in range(20):
        costs = nnls(shares / scales * weights[:, None], weights, maxiter=1000)[0] / scales
        weights = np.maximum(np.abs(shares @ costs - 1), 0.005) ** -0.5
    return costs
