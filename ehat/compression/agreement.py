"""Scores that need no labels: what each kind of head's user would notice of a changed model."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from torch import Tensor

from ..models.labels import IGNORED_LABEL
from ..models.single_stack import SingleStackSupernet
from ..types import Batch

Rows = Sequence[np.ndarray] | np.ndarray
"""For each example, its `row_outputs`."""

_RESAMPLES, _NEIGHBOURS = 200, 10


class Agreement(NamedTuple):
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


def row_outputs(model: SingleStackSupernet, outputs: Tensor, batch: Batch) -> list[np.ndarray]:
    """Of each row, without its padding: a language model's summed loss and its count of tokens, a
    reader's span, or else logits or vectors as [tokens or 1, outputs]."""
    real = batch["attention_mask"] != 0
    if model.is_language_model:
        labels = batch["labels"]
        if model.family.is_causal:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        losses = F.cross_entropy(outputs.flatten(0, 1), labels.flatten(), reduction="none")
        sums = losses.view_as(labels).sum(1), (labels != IGNORED_LABEL).sum(1)
        return [*torch.stack(sums, 1).double().numpy()]
    if len(model.label_names) == 2:
        return [*outputs.where(real[:, None], -math.inf).argmax(2).numpy()]
    if model.labels_tokens:
        return [row[used].numpy() for row, used in zip(outputs, real, strict=True)]
    return [*outputs[:, None].numpy()]


def class_counts(model: SingleStackSupernet, theirs: Rows, ours: Rows) -> ClassCounts | None:
    """None for a head without classes."""
    if not hasattr(model, "class_layer") or (classes := model.config.num_labels) == 1:
        return None

    def chosen(logits: np.ndarray) -> np.ndarray:
        if model.config.problem_type == "multi_label_classification":
            return logits > 0
        return logits[:, :classes].argmax(1)[:, None] == np.arange(classes)

    pairs = [(chosen(one), chosen(other)) for one, other in zip(theirs, ours, strict=True)]
    counts = np.array([[one.sum(0), other.sum(0), (one & other).sum(0)] for one, other in pairs])
    return ClassCounts(source=counts[:, 0], result=counts[:, 1], both=counts[:, 2])


def agreement(
    model: SingleStackSupernet, theirs: Rows, ours: Rows, queries: Sequence[Hashable] | None
) -> Agreement:
    """A reranker's rows have `queries`."""
    if counts := class_counts(model, theirs, ours):
        return _of_tags(model, counts) if model.labels_tokens else _by_class(counts)
    source, result = np.stack([*theirs]), np.stack([*ours])
    if model.is_language_model:
        return _perplexity(source, result)
    if len(model.label_names) == 2:
        same = (source == result).all(1)
        return _resampled("agreement", len(same), lambda rows: same[rows].mean())
    if model.is_embedder:
        return _of_neighbours(normalize(source[:, 0]), normalize(result[:, 0]))
    source, result = source[:, 0, 0], result[:, 0, 0]
    if queries is not None:
        return _of_order(source, result, queries)
    return _resampled(
        "R² against the source",
        len(source),
        lambda rows: r2_score(source[rows], result[rows]) if len(rows) > 1 else 0.0,
    )


def _resampled(
    metric: str, count: int, score: Callable[[np.ndarray], float], least_error: float = 0.0
) -> Agreement:
    """With the bootstrap's error. Where that sees no miss, it is one example's worth."""
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    error = float(np.std([*map(score, draws)])) or 1 / count
    return Agreement(metric, float(score(np.arange(count))), max(error, least_error))


def _by_class(counts: ClassCounts) -> Agreement:
    """The mean F1 over the classes that either model gives, so that a rare one counts in full."""
    both, given = 2 * counts.both, counts.source + counts.result

    def score(rows: np.ndarray) -> float:
        above, below = both[rows].sum(0), given[rows].sum(0)
        return float(np.mean(above[below > 0] / below[below > 0])) if below.any() else 1.0

    sizes = counts.source.sum(0)[counts.source.any(0)]
    one_miss_each = float(np.linalg.norm(1 / (sizes + 1))) / max(len(sizes), 1)
    return _resampled("agreement by class", len(both), score, one_miss_each)


def _of_tags(model: SingleStackSupernet, counts: ClassCounts) -> Agreement:
    """Most tokens are outside any entity, and easy."""
    inside = [number for number, tag in model.config.id2label.items() if tag != "O"]
    both, given = (
        2 * counts.both[:, inside].sum(1),
        (counts.source + counts.result)[:, inside].sum(1),
    )
    return _resampled("F1 against the source", len(both), lambda rows: _ratio(both, given, rows))


def _of_neighbours(source: np.ndarray, result: np.ndarray) -> Agreement:
    cosines = (source * result).sum(1)
    if not (count := min(_NEIGHBOURS, len(source) // 4)):
        return _resampled("cosine to the source", len(source), lambda rows: cosines[rows].mean())
    theirs, ours = (kneighbors_graph(vectors, count) for vectors in (source, result))
    kept = np.asarray(theirs.multiply(ours).sum(1)).ravel() / count
    note = (
        f"That is the share of each text's {count} nearest neighbours which stay so. Its vectors "
        f"have a mean cosine of {cosines.mean():.4f} to the source's."
    )
    found = _resampled("agreement of neighbours", len(kept), lambda rows: kept[rows].mean())
    return found._replace(notes=[note])


def _of_order(source: np.ndarray, result: np.ndarray, queries: Sequence[Hashable]) -> Agreement:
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
    found = _resampled("agreement of order", len(kept), lambda rows: _ratio(kept, pairs, rows))
    return found._replace(error=found.error * 2**0.5)  # each pair stands in two rows


def _perplexity(source: np.ndarray, result: np.ndarray) -> Agreement:
    tokens, everyone = source[:, 1], np.arange(len(source))
    theirs, ours = (math.exp(_ratio(side[:, 0], tokens, everyone)) for side in (source, result))
    gaps = result[:, 0] - source[:, 0]
    error = _resampled("", len(gaps), lambda rows: _ratio(gaps, tokens, rows)).error
    return Agreement("perplexity", result=ours, error=ours * error, source=theirs)


def _ratio(above: np.ndarray, below: np.ndarray, rows: np.ndarray) -> float:
    """With nothing to get wrong, it is 1."""
    return float(above[rows].sum() / total) if (total := below[rows].sum()) else 1.0
