"""Scores an embedder's vectors for a validation file."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.sbert.losses import scale_of
from ..models.sbert.module_files import EmbedderConfig
from ..models.sbert.pooling import paired_similarities, similarities
from . import metrics
from .evaluator import Metrics
from .metrics import Scores

_CHUNK_SCORES = 2**22


def scorer(
    config: EmbedderConfig,
    sides: Sequence[np.ndarray],
    labels: Sequence[float] | None,
    source: Tensor | None,
) -> Metrics:
    """The metrics for the first side's vectors, then the second's. `sides` number a row's texts."""
    split = int(sides[0].max()) + 1

    def score(embeddings: np.ndarray, _: np.ndarray) -> Scores:
        vectors, scores = torch.from_numpy(embeddings), Scores()
        firsts, seconds = vectors[:split], vectors[split:]
        if labels is not None:
            values = paired_similarities(firsts[sides[0]], seconds[sides[1]], config.similarity)
            both = metrics.correlations(values[:, None].numpy(), np.array(labels))
            scores = {key: both[key] for key in ("spearman", "pearson")}
            scores["loss"] = 1 - both["pearson"]
        elif len(sides) == 2:
            scores = _retrieval(config, firsts, seconds, sides)
            if source is not None:
                on_index = _retrieval(config, firsts, source[split:], sides)
                scores["source_index_ndcg_at_10"] = on_index["ndcg_at_10"]
        if source is not None:
            scores["source_cosine"] = cosine = float(F.cosine_similarity(vectors, source).mean())
            scores.setdefault("loss", 1 - cosine)
        return scores

    return score


def _retrieval(
    config: EmbedderConfig, queries: Tensor, documents: Tensor, sides: Sequence[np.ndarray]
) -> Scores:
    """Scores each query against all documents. The loss is that of picking a relevant one."""
    totals, size = Scores(), max(_CHUNK_SCORES // len(documents), 1)
    for start in range(0, len(queries), size):
        scores = similarities(queries[start : start + size], documents, config.similarity)
        inside = (sides[0] >= start) & (sides[0] < start + size)
        is_relevant = np.zeros(scores.shape, bool)
        is_relevant[sides[0][inside] - start, sides[1][inside]] = True
        log_probabilities = (scores * scale_of(config)).log_softmax(1)
        of_relevant = log_probabilities.where(torch.from_numpy(is_relevant), -torch.inf)
        part = metrics.retrieval(scores.numpy(), is_relevant)
        part["loss"] = -float(of_relevant.logsumexp(1).mean())
        for key, value in part.items():
            totals[key] = totals.get(key, 0) + value * len(scores) / len(queries)
    return totals
