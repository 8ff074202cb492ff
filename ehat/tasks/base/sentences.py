"""What all tasks share that give one or two texts a class, a value or both."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from ...data.collate import Collator
from ...data.examples import Dataset, Examples
from ...data.label_text import Classes, class_name, is_mark
from ...data.readers.table import Column, read_table
from ...errors import InputError, notify
from ...evaluation.dev_set import DevSet
from ...evaluation.evaluator import is_better
from ...iteration import batched
from ...models.supernet import Supernet
from ...types import Prediction, Tokenizer
from . import class_ids
from .classifier import ClassifierTask
from .task import Predict
from .text_rows import Texts, with_texts

Label = float | tuple[float, float]  # a class's place, a value, or both
Labelled = Iterable[tuple[Texts, Label]]

_MATCHED_ROWS = 512


class SentenceTask(ClassifierTask):
    def read_train(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def read_dev(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def read_texts(self, path: Path) -> Iterable[Texts]:
        raise NotImplementedError

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        return {name: self._encode(rows, tokenizer) for name, rows in self.read_train().items()}

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        sets = {name: self._encode(rows, tokenizer) for name, rows in self.read_dev().items()}
        return {
            name: DevSet(data, self._scores, self._constant_scores(data.column("labels")))
            for name, data in sets.items()
        }

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        config, count = self._model_config, len(self.classes)
        for rows in batched(self.read_texts(path), batch_size):
            for texts, logits in zip(rows, predict(self._tokens(rows, tokenizer)), strict=True):
                record = with_texts(texts)
                if count or class_ids.ends_in_sigmoid(config):
                    chances = logits[:count].softmax(0) if count else logits.sigmoid()
                    record["label"] = config.id2label[int(chances.argmax())]
                    record["probability"] = float(chances.max())
                if self.has_value:
                    record["value"] = float(logits[-1])
                yield record

    def _answers_and_labels(
        self, model: Supernet, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = list(chain(*self.read_train().values()))
        rows, answers = rows[:: -(-len(rows) // _MATCHED_ROWS)], []
        length = min(self.max_length, model.max_length)
        for run in batched(rows, 32):
            batch = Collator(model).inputs(self._tokens([t for t, _ in run], tokenizer, length))
            with torch.no_grad():
                logits = model(**batch, **model.scoring_options(batch)).logits
            answers += logits[:, : len(self.classes)].argmax(1).tolist()
        labels = np.array([label for _, label in rows]).reshape(len(rows), -1)[:, 0].astype(int)
        return np.array(answers), labels

    def _labelled(
        self,
        path: Path,
        columns: Sequence[Column],
        classes: Classes | None,
        parse_value: Callable[[str, str], float],
        implied_header: Sequence[str] = (),
    ) -> Labelled:
        """The first column is the label. Rows that have none are left out, and counted."""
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

        return self._with_labels(((own, renumbered(label)) for own, label in labelled), tokenizer)

    def _constant_scores(self, labels: np.ndarray) -> dict[str, float]:
        """Of always answering the commonest class or the last one, and the mean value."""
        columns, count = labels.reshape(len(labels), -1), len(self.classes)
        last = self._order.index(count - 1) if self._order else count - 1
        answers = {np.bincount(columns[:, 0].astype(int)).argmax(), last} if count else {0}
        best: dict[str, float] = {}
        for answer in answers:
            logits = [*(np.arange(count) == answer), *[columns[:, -1].mean()] * self.has_value]
            scores = self._scores(np.tile(np.array(logits, float), (len(labels), 1)), labels)
            best |= {k: v for k, v in scores.items() if is_better(k, v, best.get(k, np.nan))}
        return best
