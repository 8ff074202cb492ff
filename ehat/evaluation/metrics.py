"""The benchmarks' official metrics, from logits and labels."""

import numpy as np
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef, mean_squared_error

Scores = dict[str, float]


def accuracy(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return {"accuracy": float(accuracy_score(labels, logits.argmax(1)))}


def accuracy_and_f1(logits: np.ndarray, labels: np.ndarray, average: str = "binary") -> Scores:
    f1 = f1_score(labels, logits.argmax(1), average=average, zero_division=0)
    return accuracy(logits, labels) | {"f1": float(f1)}


def accuracy_and_macro_f1(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return accuracy_and_f1(logits, labels, average="macro")


def matthews_correlation(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return {"matthews_correlation": float(matthews_corrcoef(labels, logits.argmax(1)))}


def correlations(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """A regression's scores. A correlation with a constant is undefined, and is given as 0."""
    values, labels = logits[:, 0].astype(float), labels.astype(float)
    varies = np.ptp(values) > 0 and np.ptp(labels) > 0
    return {
        "pearson": float(stats.pearsonr(values, labels)[0]) if varies else 0.0,
        "spearman": float(stats.spearmanr(values, labels)[0]) if varies else 0.0,
        "mse": float(mean_squared_error(labels, values)),
    }


def label_f1s(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """A multi-label classifier's F1 scores. Its labels apply from a probability of one half."""
    return {
        f"{average}_f1": float(f1_score(labels > 0.5, logits > 0, average=average, zero_division=0))
        for average in ("micro", "macro")
    }


def retrieval(scores: np.ndarray, is_relevant: np.ndarray) -> Scores:
    """nDCG and recall at 10, from scores of [queries, documents]. Ties count against the model."""
    top = np.lexsort((is_relevant, -scores))[:, :10]
    hits, relevant = np.take_along_axis(is_relevant, top, 1), is_relevant.sum(1)
    gains = 1 / np.log2(np.arange(top.shape[1]) + 2)
    ideal = gains.cumsum()[np.minimum(relevant, len(gains)) - 1]
    return {
        "ndcg_at_10": float((hits @ gains / ideal).mean()),
        "recall_at_10": float((hits.sum(1) / relevant).mean()),
    }


def reciprocal_rank(scores: np.ndarray, is_relevant: np.ndarray) -> float:
    """The reciprocal rank of one query's best relevant document. Ties count against the model."""
    return float(1 / (1 + (scores[~is_relevant] >= scores[is_relevant].max()).sum()))
