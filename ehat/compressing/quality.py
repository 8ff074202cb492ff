"""The result's score beside the source's, with the standard error of their difference."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.labels import IGNORED_LABEL
from ..models.stack import StackSupernet
from ..tasks.collate import Collator
from ..tasks.evaluation import Evaluator, is_better
from ..tasks.task import DevSet
from ..types import Batch

Answer = Callable[[Batch], Tensor]
"""A model's logits or vectors, in any runtime."""

_SWAPS = 30


class Quality(NamedTuple):
    metric: str
    source: float
    result: float
    error: float
    examples: int

    @property
    def drop(self) -> float:
        """As a share of the source's score."""
        lost = self.source - self.result
        return (lost if is_better(self.metric, 1, 0) else -lost) / max(abs(self.source), 1e-12)


def labelled_quality(
    model: StackSupernet, source: Answer, result: Answer, dev: DevSet, collate: Collator, size: int
) -> Quality:
    """The error is how far the difference varies when the two sides swap rows at random, which
    serves any metric."""
    seen = list[tuple[np.ndarray, np.ndarray]]()

    def keep(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        seen.append((logits, labels))
        return {}

    for answer in source, result:
        forward = lambda batch, _: {"loss": torch.zeros(()), "logits": answer(batch)}  # noqa: B023, E731
        Evaluator(model, {"": (dev.data, keep)}, forward, collate, size)(model.full_subnet)
    ((theirs, labels), (ours, _)), metrics, rng = seen, dev.metrics, np.random.default_rng(0)
    assert metrics is not None
    metric, differences = next(iter(metrics(theirs, labels))), []
    for _ in range(_SWAPS):
        swaps = rng.random((len(ours), *[1] * (ours.ndim - 1))) < 0.5
        first, second = (np.where(own, theirs, ours) for own in (swaps, ~swaps))
        differences.append(metrics(first, labels)[metric] - metrics(second, labels)[metric])
    scores = (float(metrics(own, labels)[metric]) for own in (theirs, ours))
    error = math.sqrt(np.mean(np.square(differences)))
    return Quality(metric, next(scores), next(scores), error, dev.scored or len(dev.data))


def unlabelled_quality(
    model: StackSupernet, source: Answer, result: Answer, batches: Iterable[Batch]
) -> Quality:
    """A language model's perplexity, or else the agreement with the source."""
    if model.predicts_words:
        rows = torch.cat([_surprises(model, source, result, batch) for batch in batches])
        theirs, ours = (math.exp(_ratio(rows[:, side], rows[:, 2])[0]) for side in (0, 1))
        error = ours * _ratio(rows[:, 1] - rows[:, 0], rows[:, 2])[1]
        return Quality("perplexity", theirs, ours, error, len(rows))
    parts = [_agreements(model, source(batch), result(batch), batch) for batch in batches]
    (metric, *_), *sides = zip(*parts, strict=True)
    got, possible = (torch.cat(side).double() for side in sides)
    if metric == "R² against the source":
        possible = (possible - possible.mean()).square()
        got = possible - got
    score, error = _ratio(got, possible)
    if not error and not model.has_modules:  # a few rows without a miss prove little
        error = 1 / len(got)
    return Quality(metric, 1.0, score, error, len(got))


def _agreements(
    model: StackSupernet, theirs: Tensor, ours: Tensor, batch: Batch
) -> tuple[str, Tensor, Tensor]:
    """Its name, and each row's part in its numerator and its denominator."""
    real, ones, config = batch["attention_mask"] != 0, torch.ones(len(ours)), model.config
    if model.has_modules:
        return "cosine to the source", F.cosine_similarity(theirs, ours), ones
    if model.labels_tokens:  # most tokens are outside any entity, and easy
        outside = next((number for number, tag in config.id2label.items() if tag == "O"), -1)
        tags = torch.stack([theirs.argmax(2), ours.argmax(2)])
        counted = (tags != outside) & real
        return (
            "F1 against the source",
            (counted & (tags[0] == tags[1])).sum((0, 2)),
            counted.sum((0, 2)),
        )
    if len(model.label_names) == 2:
        spans = (own.where(real[:, None], -math.inf).argmax(2) for own in (theirs, ours))
        return "agreement", (next(spans) == next(spans)).all(1), ones
    if config.num_labels == 1:
        return "R² against the source", (theirs - ours)[:, 0].square(), theirs[:, 0]
    if config.problem_type == "multi_label_classification":
        return "agreement", ((theirs > 0) == (ours > 0)).all(1), ones
    return "agreement", theirs.argmax(1) == ours.argmax(1), ones


def _surprises(model: StackSupernet, source: Answer, result: Answer, batch: Batch) -> Tensor:
    """For each row, both sides' summed losses, and how many tokens they are for."""
    labels = batch["labels"]
    if model.family.is_causal:
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    sums = [
        F.cross_entropy(own(batch).flatten(0, 1), labels.flatten(), reduction="none")
        .view_as(labels)
        .sum(1)
        for own in (source, result)
    ]
    return torch.stack([*sums, (labels != IGNORED_LABEL).sum(1)], 1).double()


def _ratio(above: Tensor, below: Tensor) -> tuple[float, float]:
    """Of the sums, with its standard error over the rows. With nothing to get wrong, it is 1."""
    if not (total := float(below.sum())):
        return 1.0, 0.0
    ratio, count = float(above.sum()) / total, len(below)
    spread = float((above - ratio * below).square().sum()) * count / max(count - 1, 1)
    return ratio, math.sqrt(spread) / total
