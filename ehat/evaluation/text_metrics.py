"""Scores of generated texts against references, from sacrebleu and rouge-score."""

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..types import Record

METRICS = "bleu", "chrf", "rouge_l"
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"  # Thai, Lao, Myanmar, Khmer, kana
)
_HAN = "\u3400-\u9fff"
# rouge-score's own words are runs of a to z, which would leave nothing of most languages.
_WORD = re.compile(
    rf"[{_UNSPACED}{_HAN}]|(?:(?![{_UNSPACED}{_HAN}])[\w\u0300-\u036f\u0900-\u0dff])+"
)


class TextScore(NamedTuple):
    """A metric's counts for each text, and the score, up to 100, that a sum of those gives."""

    counts: np.ndarray
    of_sum: Callable[[np.ndarray], float]

    @property
    def value(self) -> float:
        return self.of_sum(self.counts.sum(0))


def text_score(metric: str, texts: Sequence[str], references: Sequence[str]) -> TextScore:
    if metric == "rouge_l":
        from rouge_score.rouge_scorer import RougeScorer

        words = SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
        scores = map(RougeScorer(["rougeL"], tokenizer=words).score, references, texts)
        counts = np.array([[score["rougeL"].fmeasure, 1] for score in scores])
        return TextScore(counts, lambda total: float(100 * total[0] / total[1]))
    from sacrebleu.metrics import BLEU, CHRF

    scorer = CHRF() if metric == "chrf" else BLEU(tokenize=bleu_tokenizer(references), force=True)
    counts = np.array(scorer._extract_corpus_statistics(texts, [references]))
    return TextScore(counts, lambda total: scorer._compute_score_from_stats(total.tolist()).score)


def bleu_scores(texts: Sequence[str], references: Sequence[str], is_tokenised: bool) -> Record:
    from sacrebleu.metrics import BLEU

    bleu = BLEU(tokenize=bleu_tokenizer(references, is_tokenised), force=True)
    score = bleu.corpus_score(texts, [references]).score
    return {"bleu": score, "bleu_signature": str(bleu.get_signature())}


def bleu_tokenizer(references: Sequence[str], is_tokenised: bool = False) -> str:
    """The name of sacrebleu's tokenizer. Some scripts put no spaces between words. They are known
    by their letters, since a corpus's file suffix may be anything."""
    text = " ".join(references[:1000])
    han, unspaced = (len(re.findall(f"[{letters}]", text)) for letters in (_HAN, _UNSPACED))
    has_words = is_tokenised and len(text) < 8 * len(text.split())
    if han + unspaced < len(text) / 4 or has_words:
        return "none" if is_tokenised else "13a"
    return "zh" if han > 10 * unspaced else "char"
