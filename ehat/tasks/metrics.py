"""The benchmarks' official metrics, from logits and labels."""

import numpy as np
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef, mean_squared_error

Scores = dict[str, float]


def accuracy(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return {"accuracy": float(accuracy_score(labels, logits.argmax(1)))}


def accuracy_and_f1(logits: np.ndarray, labels: np.ndarray) -> Scores:
    f1 = f1_score(labels, logits.argmax(1), average="binary", zero_division=0)
    return accuracy(logits, labels) | {"f1": float(f1)}


def accuracy_and_macro_f1(logits: np.ndarray, labels: np.ndarray) -> Scores:
    f1 = f1_score(labels, logits.argmax(1), average="macro", zero_division=0)
    return accuracy(logits, labels) | {"f1": float(f1)}


def matthews_correlation(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return {"matthews_correlation": float(matthews_corrcoef(labels, logits.argmax(1)))}


def correlations(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """A correlation with a constant is undefined, and is given as 0."""
    values, labels = logits[:, 0].astype(float), labels.astype(float)
    varies = np.ptp(values) > 0 and np.ptp(labels) > 0
    return {
        "pearson": float(stats.pearsonr(values, labels)[0]) if varies else 0.0,
        "spearman": float(stats.spearmanr(values, labels)[0]) if varies else 0.0,
        "mse": float(mean_squared_error(labels, values)),
    }
