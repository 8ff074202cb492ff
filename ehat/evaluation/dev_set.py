"""A set to validate on, and whether a score on it says more than a constant answer would."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..data.examples import Dataset
from .evaluator import Metrics, is_better

_IN_PERCENT = ("f1", "exact_match")  # as a first metric, only SQuAD's


class DevSet(NamedTuple):
    """Examples with the metrics that score them."""

    data: Dataset
    metrics: Metrics | None
    constant: dict[str, float]  # the best scores of a model that ignores its input
    scored: int | None = None  # how many things, if they are not the examples


def score_warnings(scores: Mapping[str, float], dev: DevSet) -> list[str]:
    """Warns of a score that does not beat a constant answer's by two standard errors: of a share,
    or of a correlation with unrelated values."""
    metric = next(iter(dev.constant), None)
    if metric is None or metric not in scores:
        return []
    score, constant, count = scores[metric], dev.constant[metric], dev.scored or len(dev.data)
    scale = 100 if metric in _IN_PERCENT else 1
    is_share = metric == "accuracy" or metric in _IN_PERCENT
    noise = 2 * math.sqrt((constant * (scale - constant) if is_share else 1) / count)
    if not is_better(metric, score, constant):
        return [f"the {metric} of {score:.3f} is no better than a constant answer, {constant:.3f}"]
    if score - constant > noise:
        return []
    return [
        f"the {metric} of {score:.3f} is within noise of a constant answer's, which is "
        f"{constant:.3f} ± {noise:.3f} on {count} examples"
    ]
