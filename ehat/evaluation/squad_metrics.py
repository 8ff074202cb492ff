"""Exact match and F1 of answers in percent, by SQuAD's official rules."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from ..data.readers.squad_files import Question

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def score_answers(answers: Sequence[str], questions: Sequence[Question]) -> dict[str, float]:
    """Scores each answer against its closest reference. Without any, the right one is empty."""
    f1 = exact = 0.0
    for answer, question in zip(answers, questions, strict=True):
        words = _words(answer)
        references = [*filter(None, (_words(text) for _, text in question.answers))] or [[]]
        f1 += max(_f1(words, reference) for reference in references)
        exact += words in references
    return {"f1": 100 * f1 / len(answers), "exact_match": 100 * exact / len(answers)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _f1(words: list[str], reference: list[str]) -> float:
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference)) if words or reference else 1.0
