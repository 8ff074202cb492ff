"""Scores that need no labels: what each kind of head's user would notice of a changed model."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import Batch
from .labels import IGNORED_LABEL

Answers = Sequence[np.ndarray] | np.ndarray
"""What `AgreementMetric.answers` gives for each example."""
Queries = Sequence[Hashable] | None
"""The query for which each of a reranker's examples is ranked."""
_RESAMPLES, _NEIGHBOURS = 200, 10


class Agreement(NamedTuple):
    """A metric's value for the changed model, with its standard error, and for the source."""

    metric: str
    result: float
    error: float
    source: float = 1.0
    notes: Sequence[str] = ()


class ClassCounts(NamedTuple):
    """How often each model gives each class, and both do, as [examples, classes]."""

    source: np.ndarray
    result: np.ndarray
    both: np.ndarray


class AgreementMetric:
    """Compares a head's answers with those of the source, the model that it was cut from."""

    is_per_token = False

    def answers(self, outputs: Tensor, batch: Batch) -> list[np.ndarray]:
        """Each row's answer, without padding. By default that is its outputs, as [1, outputs]."""
        return [*outputs[:, None].numpy()]

    def class_counts(self, source: Answers, result: Answers) -> ClassCounts | None:
        """Counts each model's classes. It is None for a head without classes."""
        return None

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        raise NotImplementedError


@dataclass
class ClassAgreement(AgreementMetric):
    """The mean F1 over the classes that either model gives, so that a rare one counts in full."""

    names: Sequence[str]
    is_multi_label: bool = False

    def class_counts(self, source: Answers, result: Answers) -> ClassCounts:
        pairs = zip(map(self._chosen, source), map(self._chosen, result), strict=True)
        counts = np.array([[a.sum(0), b.sum(0), (a & b).sum(0)] for a, b in pairs])
        return ClassCounts(source=counts[:, 0], result=counts[:, 1], both=counts[:, 2])

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        counts = self.class_counts(source, result)
        both, total = 2 * counts.both, counts.source + counts.result

        def macro_f1(rows: np.ndarray) -> float:
            above, below = both[rows].sum(0), total[rows].sum(0)
            return float(np.mean(above[below > 0] / below[below > 0])) if below.any() else 1.0

        sizes = counts.source.sum(0)[counts.source.any(0)]
        one_miss_each = float(np.linalg.norm(1 / (sizes + 1))) / max(len(sizes), 1)
        return _resampled("agreement by class", len(both), macro_f1, least_error=one_miss_each)

    def _chosen(self, logits: np.ndarray) -> np.ndarray:
        if self.is_multi_label:
            return logits > 0
        return logits[:, : len(self.names)].argmax(1)[:, None] == np.arange(len(self.names))


@dataclass
class ZeroShotAgreement(ClassAgreement):
    """Agreement on each text's best candidate label. A text's pairs are adjacent, and the best is
    the one with the largest logit for entailment."""

    entailment: int = -1

    def class_counts(self, source: Answers, result: Answers) -> ClassCounts:
        return super().class_counts(*map(self._by_text, (source, result)))

    def _by_text(self, pairs: Answers) -> np.ndarray:
        return np.stack([*pairs])[:, 0, self.entailment].reshape(-1, 1, len(self.names))


class TagAgreement(ClassAgreement):
    """The F1 over the tokens in entities, since most tokens are outside any, and easy."""

    is_per_token = True

    def answers(self, outputs: Tensor, batch: Batch) -> list[np.ndarray]:
        masks = batch["attention_mask"] != 0
        return [row[is_real].numpy() for row, is_real in zip(outputs, masks, strict=True)]

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        counts, inside = self.class_counts(source, result), np.array(self.names) != "O"
        both = 2 * counts.both[:, inside].sum(1)
        total = (counts.source + counts.result)[:, inside].sum(1)
        return _resampled("F1 against the source", len(both), partial(_ratio, both, total))


class SpanAgreement(AgreementMetric):
    """The share of questions whose answer starts and ends at the same tokens."""

    def answers(self, outputs: Tensor, batch: Batch) -> list[np.ndarray]:
        is_real = batch["attention_mask"][:, None] != 0
        return [*outputs.where(is_real, -math.inf).argmax(2).numpy()]

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        is_same = (np.stack([*source]) == np.stack([*result])).all(1)
        return _resampled("agreement", len(is_same), lambda rows: is_same[rows].mean())


class ValueAgreement(AgreementMetric):
    """The R² of a single output, or for a reranker the agreement of its order."""

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        from sklearn.metrics import r2_score

        theirs, ours = (np.stack([*side])[:, 0, 0] for side in (source, result))
        if queries is not None:
            return _order_agreement(theirs, ours, queries)

        def r2(rows: np.ndarray) -> float:
            return r2_score(theirs[rows], ours[rows]) if len(rows) > 1 else 0.0

        return _resampled("R² against the source", len(theirs), r2)


@dataclass
class NeighbourAgreement(AgreementMetric):
    """The share of each vector's nearest neighbours that stay so."""

    item: str = "text"

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        from sklearn.neighbors import kneighbors_graph
        from sklearn.preprocessing import normalize

        theirs, ours = (normalize(np.stack([*side])[:, 0]) for side in (source, result))
        cosines, texts = (theirs * ours).sum(1), len(theirs)
        if not (count := min(_NEIGHBOURS, texts // 4)):
            return _resampled("cosine to the source", texts, lambda rows: cosines[rows].mean())
        shared = kneighbors_graph(theirs, count).multiply(kneighbors_graph(ours, count))
        kept = np.asarray(shared.sum(1)).ravel() / count
        note = (
            f"That is the share of each {self.item}'s {count} nearest neighbours which stay so. "
            f"Its vectors have a mean cosine of {cosines.mean():.4f} to the source's."
        )
        agreement = _resampled("agreement of neighbours", texts, lambda rows: kept[rows].mean())
        return agreement._replace(notes=[note])


@dataclass
class Perplexity(AgreementMetric):
    """Each language model's perplexity on the text. An answer is a summed loss and its tokens."""

    predicts_next: bool

    def answers(self, outputs: Tensor, batch: Batch) -> list[np.ndarray]:
        labels = batch["labels"]
        if self.predicts_next:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        losses = F.cross_entropy(outputs.flatten(0, 1), labels.flatten(), reduction="none")
        sums = losses.view_as(labels).sum(1), (labels != IGNORED_LABEL).sum(1)
        return [*torch.stack(sums, 1).double().numpy()]

    def score(self, source: Answers, result: Answers, queries: Queries = None) -> Agreement:
        (source_losses, tokens), (losses, _) = np.stack([*source], 1), np.stack([*result], 1)
        rows = np.arange(len(tokens))
        theirs, ours = (math.exp(_ratio(side, tokens, rows)) for side in (source_losses, losses))
        error = _resampled("", len(rows), partial(_ratio, losses - source_losses, tokens)).error
        return Agreement("perplexity", result=ours, error=ours * error, source=theirs)


def _resampled(
    metric: str, count: int, score: Callable[[np.ndarray], float], least_error: float = 0.0
) -> Agreement:
    """A score with its bootstrap error. Where that sees no miss, it is one example's worth."""
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    error = float(np.std([*map(score, draws)])) or 1 / count
    return Agreement(metric, float(score(np.arange(count))), max(error, least_error))


def _order_agreement(
    source: np.ndarray, result: np.ndarray, queries: Sequence[Hashable]
) -> Agreement:
    """The share of a query's pairs of documents that keep their order. Where no query has two, all
    rows count as one's."""
    groups = defaultdict[Hashable, list[int]](list)
    for row, query in enumerate(queries):
        groups[query].append(row)
    everyone = [*range(len(queries))]
    rivals = [groups[query] if len(groups) < len(queries) else everyone for query in queries]
    signs = [
        [np.sign(scores[row] - scores[others]) for scores in (source, result)]
        for row, others in enumerate(rivals)
    ]
    pairs = np.array([np.count_nonzero(theirs) for theirs, _ in signs])
    kept = np.array([(theirs * ours > 0).sum() for theirs, ours in signs])
    agreement = _resampled("agreement of order", len(kept), lambda rows: _ratio(kept, pairs, rows))
    return agreement._replace(error=agreement.error * 2**0.5)  # each pair stands in two rows


def _ratio(above: np.ndarray, below: np.ndarray, rows: np.ndarray) -> float:
    """The ratio of two sums over `rows`. With nothing to get wrong, it is 1."""
    return float(above[rows].sum() / total) if (total := below[rows].sum()) else 1.0
