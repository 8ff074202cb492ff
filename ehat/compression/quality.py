"""The result's score beside the source's, with the standard error of their difference."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.collate import Collator
from ..data.examples import Dataset
from ..distillation.transfer_set import TransferSet
from ..evaluation.dev_set import DevSet
from ..evaluation.evaluator import Evaluator, is_better
from ..models.agreement import AgreementMetric, ClassAgreement, ClassCounts, Queries
from ..models.supernet import Supernet
from ..training.checkpoints.resuming import fingerprint
from ..types import Batch

Answer = Callable[[Batch], Tensor]
"""A model's logits or vectors, in any runtime."""

Retokenised = tuple[Dataset, Collator]
"""The same texts, for a model with a trimmed vocabulary."""

_SWAPS, _FEW_EXAMPLES, _SHOWN_CLASSES = 30, 30, 6
_BATCH_TOKENS = 512


class Quality(NamedTuple):
    metric: str
    source: float
    result: float
    error: float
    examples: int
    notes: Sequence[str] = ()  # sentences
    warnings: Sequence[str] = ()

    @property
    def drop(self) -> float:
        """What the result has lost, as a share of the source's score."""
        lost = self.source - self.result
        return (lost if is_better(self.metric, 1, 0) else -lost) / max(abs(self.source), 1e-12)


class LabelledScorer:
    """Scores the source and a result on labelled rows, by the task's own metric."""

    def __init__(self, model: Supernet, source: Answer, dev: DevSet, collate: Collator) -> None:
        self._model, self._dev, self._collate = model, dev, collate
        self._size = max(_BATCH_TOKENS // model.input_format.length_of(dev.data[0]), 1)
        self._theirs, self._labels = self._outputs(source, dev.data, collate, self._size)
        assert dev.metrics is not None
        self._metrics = dev.metrics
        self.source_scores = dev.metrics(self._theirs, self._labels)
        self.fingerprint = f"labelled, {fingerprint(dev.data, model)}"

    def __call__(
        self, result: Answer, batch_size: int | None = None, retokenised: Retokenised | None = None
    ) -> Quality:
        """The error comes from a paired permutation test, which serves any metric: the two sides
        swap rows at random. A few rows without a difference prove little, so it has a floor."""
        (data, collate), theirs = retokenised or (self._dev.data, self._collate), self._theirs
        ours, _ = self._outputs(result, data, collate, batch_size or self._size)
        metric, source = next(iter(self.source_scores.items()))
        rng, differences = np.random.default_rng(0), []

        def score(logits: np.ndarray) -> float:
            return float(self._metrics(logits, self._labels)[metric])

        for _ in range(_SWAPS):
            swaps = rng.random((len(ours), *[1] * (ours.ndim - 1))) < 0.5
            differences.append(
                score(np.where(swaps, theirs, ours)) - score(np.where(swaps, ours, theirs))
            )
        count = self._dev.scored or len(data)
        least = max(abs(source), 1) / count if metric not in ("pearson", "spearman") else 0
        error = max(math.sqrt(np.mean(np.square(differences))), least)
        quality = Quality(metric, float(source), score(ours), error=error, examples=count)
        counts = self._model.agreement.class_counts(theirs[:, None], ours[:, None])
        return _explained(quality, self._model.agreement, counts)

    def _outputs(
        self, answer: Answer, data: Dataset, collate: Collator, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        seen = list[tuple[np.ndarray, np.ndarray]]()

        def keep(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
            seen.append((logits, labels))
            return {}

        def forward(batch: Batch, _: object) -> Batch:
            return {"loss": torch.zeros(()), "logits": answer(batch)}

        model = self._model
        Evaluator(model, {"": (data, keep)}, forward, collate, size)(model.full_subnet)
        return seen[0]


class AgreementScorer:
    """Scores a result without labels: by perplexity, or by its agreement with the source."""

    def __init__(
        self,
        model: Supernet,
        source: Answer,
        examples: TransferSet,
        rows: int,
        queries: Queries = None,
        agreement: AgreementMetric | None = None,
    ) -> None:
        """`agreement` replaces the model's own."""
        self._agreement = agreement or model.agreement
        self._model, self._examples, self._queries = model, examples, queries
        self._rows = range(min(rows, len(examples)))
        self._theirs = self._outputs(source, examples, None)
        self.fingerprint = fingerprint([examples[row] for row in self._rows], model)

    def __call__(
        self, result: Answer, batch_size: int | None = None, retokenised: Retokenised | None = None
    ) -> Quality:
        examples = self._examples.retokenised(*retokenised) if retokenised else self._examples
        metric, theirs = self._agreement, self._theirs
        ours = self._outputs(result, examples, batch_size)
        counts, agreement = (
            metric.class_counts(theirs, ours),
            metric.score(theirs, ours, self._queries),
        )
        quality = Quality(**agreement._asdict(), examples=len(counts.source if counts else ours))
        return _explained(quality, metric, counts)

    def _outputs(
        self, answer: Answer, examples: TransferSet, batch_size: int | None
    ) -> list[np.ndarray]:
        tokens = batch_size * examples.mean_length if batch_size else _BATCH_TOKENS
        batches = examples.batches_of(self._rows, tokens)
        answers = self._agreement.answers
        return [row for batch in batches for row in answers(answer(batch), batch)]


Scorer = LabelledScorer | AgreementScorer


def with_warnings(quality: Quality) -> Quality:
    if quality.examples >= _FEW_EXAMPLES:
        return quality
    warning = f"the test has only {quality.examples} examples, so its score says little"
    return quality._replace(warnings=[warning])


def _explained(quality: Quality, metric: AgreementMetric, counts: ClassCounts | None) -> Quality:
    """Adds the agreement by class, since no single score shows that a rare class is lost."""
    notes, warnings = [*quality.notes], [*with_warnings(quality).warnings]
    if counts is not None and isinstance(metric, ClassAgreement):
        theirs, kept = counts.source.sum(0), counts.both.sum(0)
        worst_first = sorted(np.flatnonzero(theirs).tolist(), key=lambda c: kept[c] / theirs[c])
        said = {c: f"{kept[c]:,} of {theirs[c]:,} for {metric.names[c]}" for c in worst_first}
        if said:
            which = "by class" if len(said) <= _SHOWN_CLASSES else "in its worst classes"
            shown = ", ".join([*said.values()][:_SHOWN_CLASSES])
            notes.append(f"Of the source's answers {which}, it keeps {shown}.")
        if lost := [said[c] for c in worst_first if 2 * kept[c] < theirs[c] > 1]:
            shown = ", ".join(lost[:_SHOWN_CLASSES])
            warnings.append(f"of the source's answers, the result keeps only {shown}")
    return quality._replace(notes=notes, warnings=warnings)


@torch.no_grad()
def predicted_classes(model: Supernet, batches: Iterable[Batch]) -> list[set[int]]:
    """The classes that a classifier or a tagger predicts in each row."""
    rows, agreement = [], model.agreement
    for batch in batches:
        rows += agreement.answers(model(**batch, return_dict=True).logits.float().cpu(), batch)
    counts = agreement.class_counts(rows, rows)
    assert counts is not None
    return [{*np.flatnonzero(row).tolist()} for row in counts.source]
