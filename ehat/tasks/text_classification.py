"""Classification or regression on the user's own table."""

import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..data.examples import Dataset, Examples
from ..data.label_columns import check_enough, find_classes
from ..data.label_text import Classes, class_name, is_number, parse_value
from ..data.readers.table import Column, read_table, spelling
from ..errors import InputError
from ..evaluation import metrics
from ..evaluation.evaluator import Metrics
from ..iteration import batched
from ..limits import MAX_CLASSES
from ..types import Tokenizer
from .base.class_ids import Order
from .base.classifier import Labelled
from .base.sentences import SentenceTask
from .base.text_rows import Texts


class TextClassification(SentenceTask):
    """The task `text`. Unless they are listed, its classes take the order of a trained head."""

    needs_label_column = True
    unlabelled_target = "source_labels"
    _classes: Sequence[str] | None = None
    _takes_ids = False

    @property
    def has_numbered_classes(self) -> bool:  # type: ignore[override]
        return bool(self.options.labels)

    @property
    def class_columns(self) -> Sequence[str]:
        return [self.options.label_column]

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

    def adopt(self, outputs: Sequence[str]) -> None:
        """Takes a model's classes. A file may give their ids, unless eHAT has numbered them."""
        self._classes = self._listed() if self.options.labels and outputs else outputs
        self._takes_ids = not self.options.train_file and not any(map(is_number, self._classes))

    def _use(self, order: Order) -> None:
        if not self.options.labels:
            self._classes, order = [self.classes[place] for place in order], []
        super()._use(order)

    def read_train(self) -> dict[str, Labelled]:
        return {name: self._read(file) for name, file in self._corpora().items()}

    def read_dev(self) -> dict[str, Labelled]:
        return {"": self._read(*self._files("validation"))}

    def read_texts(self, path: Path) -> Iterable[Texts]:
        return self._unlabelled(path, self._columns()[1:])

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        """With `candidate_labels`, each text's pairs as the zero-shot pipeline makes them. The
        texts are shuffled, so that the first ones are a fair sample."""
        if not (labels := self.options.candidate_labels):
            return super().inputs(path, tokenizer)
        hypotheses = _hypotheses(self.options.hypothesis_template, labels)
        texts = [*dict.fromkeys(filter(None, (row[0] for row in self.read_texts(path))))]
        random.Random(0).shuffle(texts)
        pairs = batched(([text, hypothesis] for text in texts for hypothesis in hypotheses), 1000)
        return Examples(example for rows in pairs for example in self._tokens(rows, tokenizer))

    def _columns(self) -> list[Column]:
        label, texts = self.options.label_column, self._text_columns()
        if spelling(label) in (spelling(name) for (name,) in texts):
            raise InputError(f"the label column {label!r} is also one of --text_columns")
        return [[label], *texts]

    def _read(self, path: Path) -> Labelled:
        advice = "; --skip_labels leaves such rows out"
        if self._takes_ids:
            advice += ", and --labels names the model's outputs, in their order"
        classes = Classes(self.classes, self._takes_ids, advice) if self.classes else None
        return self._labelled(path, self._columns(), classes, parse_value)

    def _listed(self) -> list[str]:
        names = list(dict.fromkeys(map(class_name, self.options.labels)))
        if "" in names or len(names) > MAX_CLASSES:
            raise InputError(f"--labels must name up to {MAX_CLASSES} classes, and none be empty")
        check_enough(names)
        return names

    def _find_classes(self) -> list[str]:
        problem, skipped = self.options.problem_type, {*map(class_name, self.options.skip_labels)}
        if problem == "regression":
            return []
        if self.options.labels:
            return self._listed()
        labels = (
            (where, label)
            for file in self._files("train")
            for where, (label, *_) in read_table(file, self._columns())
            if class_name(label) not in skipped
        )
        return find_classes(labels, may_be_values=problem == "auto")


def _hypotheses(template: str, labels: Sequence[str]) -> list[str]:
    if len(set(labels)) != len(labels) or not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(f"--candidate_labels must name 2 to {MAX_CLASSES} different labels")
    if template.count("{}") != 1:
        raise InputError(f"--hypothesis_template needs one {{}} for the label, unlike {template!r}")
    return [template.replace("{}", label) for label in labels]
