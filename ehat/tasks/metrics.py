import numpy as np
from sklearn.metrics import accuracy_score, f1_score


def accuracy(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {"accuracy": float(accuracy_score(labels, logits.argmax(1)))}


def accuracy_and_f1(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    f1 = f1_score(labels, logits.argmax(1), average="binary", zero_division=0)
    return accuracy(logits, labels) | {"f1": float(f1)}
