"""Classification or regression on the user's own table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..limits import MAX_CLASSES
from . import metrics
from .evaluation import Metrics
from .label_text import Classes, class_name, has_fraction, is_number, parse_value
from .sentences import Labelled, SentenceTask, Texts
from .table import Column, read_table, spelling
from .task import corpus_names


class OwnTable(SentenceTask):
    _classes: Sequence[str] | None = None

    @property
    def classes(self) -> Sequence[str]:
        if self._classes is None:
            self._classes = self._find_classes()
        return self._classes

    @property
    def metrics(self) -> Metrics:
        if not self.classes:
            return metrics.correlations
        return metrics.accuracy_and_f1 if len(self.classes) == 2 else metrics.accuracy_and_macro_f1

    def adopt(self, config: Any) -> None:
        if not self.options.train_file:
            count = config.num_labels
            self._classes = (
                [config.id2label[number] for number in range(count)] if count > 1 else []
            )

    def read_train(self) -> dict[str, Labelled]:
        return {name: self._read(file) for name, file in corpus_names(self._files("train")).items()}

    def read_dev(self) -> dict[str, Labelled]:
        return {"": self._read(*self._files("validation"))}

    def read_texts(self, path: Path) -> Iterable[Texts]:
        return self._unlabelled(path, self._columns()[1:])

    def _columns(self) -> list[Column]:
        label, texts = self.options.label_column, self.options.text_columns
        if len(texts) not in (1, 2):
            raise InputError(f"--text_columns must name 1 or 2 columns, not {len(texts)}")
        if spelling(label) in map(spelling, texts):
            raise InputError(f"the label column {label!r} is also one of --text_columns")
        return [[name] for name in (label, *texts)]

    def _read(self, path: Path) -> Labelled:
        parse = Classes(self.classes, numbered=False).parse if self.classes else parse_value
        for where, (label, *texts) in read_table(path, self._columns()):
            yield texts, parse(label, where)

    def _find_classes(self) -> list[str]:
        problem, named = self.options.problem_type, self.options.labels
        if problem == "regression":
            return []
        labels = [("--labels", label) for label in named] or (
            (where, label)
            for file in self._files("train")
            for where, (label, *_) in read_table(file, self._columns())
        )
        found: dict[str, str] = {}
        for where, label in labels:
            name = class_name(label)
            if problem == "auto" and not named and has_fraction(label):
                return []
            if not name:
                raise InputError(f"{where}: the label is empty")
            if found.setdefault(name.casefold(), name) != name:
                raise InputError(
                    f"{where}: the label {name!r} differs from {found[name.casefold()]!r} only in "
                    f"case. If they are one class, list the classes with --labels"
                )
            if len(found) > MAX_CLASSES:
                raise InputError(
                    f"{where}: there are over {MAX_CLASSES} classes. Check --label_column, or "
                    f"pass --problem_type regression"
                )
        names = list(found.values())
        if len(names) < 2:
            raise InputError(f"classification needs 2 classes, but the only label is {names[0]!r}")
        if named:
            return names
        numeric = all(map(is_number, names))
        return sorted(names, key=lambda name: float(name.replace(",", ".")) if numeric else name)
