"""What all tasks share that give one or two texts a class, a value or both."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ...data.examples import Dataset, Examples
from ...data.label_text import Classes, class_name, is_mark
from ...data.readers.table import Column, read_table
from ...errors import InputError, notify
from ...evaluation.dev_set import DevSet
from ...evaluation.evaluator import Metrics, is_better
from ...types import Prediction, Tokenizer
from .class_ids import ends_in_sigmoid
from .classifier import ClassifierTask, Label, Labelled


class SentenceTask(ClassifierTask):
    @property
    def has_value(self) -> bool:
        return not self.classes

    @property
    def metrics(self) -> Metrics:
        raise NotImplementedError

    def read_dev(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        return {name: self._encode(rows, tokenizer) for name, rows in self.read_train().items()}

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        sets = {name: self._encode(rows, tokenizer) for name, rows in self.read_dev().items()}
        return {
            name: DevSet(data, self._scores, self._constant_scores(data.column("labels")))
            for name, data in sets.items()
        }

    def _prediction(self, logits: Tensor) -> Prediction:
        record, count = Prediction(), len(self.classes)
        if count or ends_in_sigmoid(self._config):
            probabilities = logits[:count].softmax(0) if count else logits.sigmoid()
            record["label"] = self._config.id2label[int(probabilities.argmax())]
            record["probability"] = float(probabilities.max())
        if self.has_value:
            record["value"] = float(logits[-1])
        return record

    def _labelled(
        self,
        path: Path,
        columns: Sequence[Column],
        classes: Classes | None,
        parse_value: Callable[[str, str], float],
        implied_header: Sequence[str] = (),
    ) -> Labelled:
        """A table's rows, labelled by the first column. Those without a label are only counted."""
        skipped, left_out = {*map(class_name, self.options.skip_labels)}, Counter[str]()
        has_text, rows = [False] * len(columns[1:]), 0
        for where, (label, *texts) in read_table(path, columns, implied_header):
            is_unlabelled = is_mark(label) and (classes is None or classes.find(label) is None)
            if is_unlabelled or class_name(label) in skipped:
                left_out[label] += 1
                continue
            has_text, rows = [*map(any, zip(has_text, texts, strict=True))], rows + 1
            yield texts, (classes.parse if classes else parse_value)(label, where)
        if not rows:
            raise InputError(f"{path} has no row with a label")
        for label, count in left_out.items():
            notify(f"{path}: left out {count} rows whose label is {label!r}")
        for (name, *_), is_used in zip(columns[1:], has_text, strict=True):
            said = f"{path}: the column {name!r} is empty in every row; check --text_columns"
            if not any(has_text):
                raise InputError(said)
            if not is_used:
                notify(f"warning: {said}")

    def _encode(self, labelled: Labelled, tokenizer: Tokenizer) -> Examples:
        ids: dict[float, int] = {place: number for number, place in enumerate(self._order or ())}

        def renumbered(label: Label) -> Label:
            if isinstance(label, tuple):
                return ids.get(label[0], label[0]), label[1]
            return ids.get(label, label)

        return self._with_labels(((row, renumbered(label)) for row, label in labelled), tokenizer)

    def _scores(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """The metrics in the task's order of classes, on which a binary F1 depends."""
        if order := self._order:
            logits, labels = logits.copy(), labels.copy()
            logits[:, order] = logits[:, : len(order)].copy()
            classes = labels.reshape(len(labels), -1)[:, 0]
            classes[:] = np.array(order)[classes.astype(int)]
        return dict(self.metrics(logits, labels))

    def _constant_scores(self, labels: np.ndarray) -> dict[str, float]:
        """The best scores of always giving the commonest or the last class, and the mean value."""
        columns, count = labels.reshape(len(labels), -1), len(self.classes)
        last = self._order.index(count - 1) if self._order else count - 1
        answers = {np.bincount(columns[:, 0].astype(int)).argmax(), last} if count else {0}
        value, best = [columns[:, -1].mean()] if self.has_value else [], dict[str, float]()
        for answer in answers:
            logits = [*(np.arange(count) == answer), *value]
            scores = self._scores(np.tile(np.array(logits, float), (len(labels), 1)), labels)
            best |= {k: v for k, v in scores.items() if is_better(k, v, best.get(k, np.nan))}
        return best
