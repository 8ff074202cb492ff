"""Scores what an encoder-decoder writes: against references, or else against the source's texts."""

from collections.abc import Callable, Sequence

import numpy as np

from ..evaluation.text_metrics import text_score
from .quality import Quality, with_warnings

Write = Callable[[Sequence[Sequence[int]]], list[str]]
"""A model's text for each prompt, in any runtime."""

_RESAMPLES, _QUICK_TEXTS = 200, 64
_SUMMARY = 0.5  # targets under this share of their sources' length are taken for summaries
_NAMES = {"bleu": "BLEU", "rouge_l": "ROUGE-L", "chrf": "chrF against the source"}


class TextScorer:
    def __init__(
        self,
        source: Write,
        prompts: Sequence[Sequence[int]],
        fingerprint: str,
        references: Sequence[str] | None = None,
        target_share: float = 1.0,
    ) -> None:
        """`target_share` is the references' length over the prompts'."""
        self._prompts, self.fingerprint, theirs = prompts, fingerprint, source(prompts)
        self._metric = "rouge_l" if target_share < _SUMMARY else "bleu"
        self._metric = "chrf" if references is None else self._metric
        self._references = theirs if references is None else references
        self._theirs = text_score(self._metric, theirs, self._references)

    def __call__(self, result: Write, is_quick: bool = False) -> Quality:
        """The error comes from a paired bootstrap. A quick score against the source's texts reads
        only some, since the source's own does not depend on which."""
        count = _QUICK_TEXTS if is_quick and self._metric == "chrf" else None
        theirs = self._theirs._replace(counts=self._theirs.counts[:count])
        ours = text_score(self._metric, result(self._prompts[:count]), self._references[:count])
        rows = np.random.default_rng(0).integers(
            len(ours.counts), size=(_RESAMPLES, len(ours.counts))
        )
        differences = [
            ours.of_sum(ours.counts[some].sum(0)) - ours.of_sum(theirs.counts[some].sum(0))
            for some in rows
        ]
        error = float(np.std(differences)) or 100 / len(ours.counts)
        name = _NAMES[self._metric]
        return with_warnings(
            Quality(name, theirs.value, ours.value, error=error, examples=len(ours.counts))
        )
