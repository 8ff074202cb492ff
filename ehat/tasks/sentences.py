"""What all tasks share that give one or two texts a class, a value or both."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.classification import (
    SupernetForSequenceClassification,
)
from ..models.loading import stored_config
from ..models.supernet import Supernet
from .evaluation import Metrics, is_better
from .examples import Dataset, Example, Examples, in_runs
from .table import Column, read_table
from .task import DevSet, Loaded, Predict, Task
from .text_files import open_text

Texts = Sequence[str]
Labelled = Iterable[tuple[Texts, Any]]


class SentenceTask(Task):
    @property
    def classes(self) -> Sequence[str]:
        """Empty in a regression."""
        raise NotImplementedError

    @property
    def has_value(self) -> bool:
        return not self.classes

    @property
    def metrics(self) -> Metrics:
        raise NotImplementedError

    def read_train(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def read_dev(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def read_texts(self, path: Path) -> Iterable[Texts]:
        raise NotImplementedError

    @property
    def model_class(self) -> type[Supernet]:
        return SupernetForSequenceClassification

    def model_options(self) -> dict[str, Any]:
        names = list(self.classes) or ["value"]
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: number for number, name in enumerate(names)},
            "problem_type": "single_label_classification" if self.classes else "regression",
        }

    def load_start(self, name: str | None, pretrained: bool, tokenizer_name: str | None) -> Loaded:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        if pretrained and (config := stored_config(str(name))):
            self._align_classes(loaded.model, config)
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded:
        loaded = super().load_trained(name, tokenizer_name)
        self.adopt(config := loaded.model.config)
        if config.num_labels != (needed := len(self.classes) or 1):
            raise InputError(
                f"{name} has {config.num_labels} outputs, but {self.name} needs {needed}"
            )
        self._align_classes(loaded.model, config)
        config.update(self.model_options())
        return loaded

    def adopt(self, config: Any) -> None:
        """Takes from a trained model what would otherwise come from the training data."""

    def _align_classes(self, model: Any, stored: Any) -> None:
        """A model that has the task's classes in another order gets them in the task's."""
        theirs = [str(stored.id2label[number]).casefold() for number in range(stored.num_labels)]
        ours = [name.casefold() for name in self.classes]
        if sorted(theirs) == sorted(ours):
            for parameter in model.body.class_layer(model).parameters():
                parameter.data = parameter.data[[theirs.index(name) for name in ours]]

    def train_data(self, tokenizer: Any) -> dict[str, Dataset]:
        return {name: self._encode(rows, tokenizer) for name, rows in self.read_train().items()}

    def dev_sets(self, tokenizer: Any) -> dict[str, DevSet]:
        sets = {name: self._encode(rows, tokenizer) for name, rows in self.read_dev().items()}
        return {
            name: DevSet(data, self.metrics, self._constant_scores(data.column("labels")))
            for name, data in sets.items()
        }

    def predict(
        self, path: Path, tokenizer: Any, predict: Predict, batch_size: int
    ) -> Iterator[dict[str, Any]]:
        for rows in in_runs(self.read_texts(path), batch_size):
            for texts, logits in zip(rows, predict(self._tokens(rows, tokenizer)), strict=True):
                record: dict[str, Any] = dict(zip(("text", "text_pair"), texts, strict=False))
                if self.classes:
                    chance, number = logits[: len(self.classes)].softmax(0).max(0)
                    record |= {"label": self.classes[number], "probability": float(chance)}
                yield record | ({"value": float(logits[-1])} if self.has_value else {})

    def _unlabelled(
        self, path: Path, columns: Sequence[Column], implied_header: Sequence[str] = ()
    ) -> Iterator[Texts]:
        """A table's texts. Where a row is one text, a .txt file holds one on each line."""
        if len(columns) == 1 and path.suffix.lower() == ".txt":
            with open_text(path) as file:
                yield from ([line.strip()] for line in file)
        else:
            yield from (row.values for row in read_table(path, columns, implied_header))

    def _tokens(self, rows: Sequence[Texts], tokenizer: Any) -> list[Example]:
        columns = [list(column) for column in zip(*rows, strict=True)]
        least = tokenizer.num_special_tokens_to_add(pair=len(columns) == 2) + len(columns)
        if self.max_length < least:
            raise InputError(f"max_seq_length is {self.max_length}, but {self.name} needs {least}")
        tokens = tokenizer(*columns, truncation=True, max_length=self.max_length)
        return [{key: values[i] for key, values in tokens.items()} for i in range(len(rows))]

    def _encode(self, labelled: Labelled, tokenizer: Any) -> Examples:
        def examples() -> Iterator[Example]:
            for run in in_runs(labelled, 1000):
                rows, labels = zip(*run, strict=True)
                for tokens, label in zip(self._tokens(rows, tokenizer), labels, strict=True):
                    yield {**tokens, "labels": label}

        return Examples(examples())

    def _constant_scores(self, labels: np.ndarray) -> dict[str, float]:
        """Of always answering the commonest class or the last one, and the mean value."""
        columns, count = labels.reshape(len(labels), -1), len(self.classes)
        answers = {np.bincount(columns[:, 0].astype(int)).argmax(), count - 1} if count else {0}
        best: dict[str, float] = {}
        for answer in answers:
            logits = [*(np.arange(count) == answer), *[columns[:, -1].mean()] * self.has_value]
            scores = self.metrics(np.tile(np.array(logits, float), (len(labels), 1)), labels)
            best |= {k: v for k, v in scores.items() if is_better(k, v, best.get(k, np.nan))}
        return best
