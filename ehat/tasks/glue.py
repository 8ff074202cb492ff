"""GLUE's tasks, from the hub or from the benchmark's own TSV files."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..data.label_text import Classes, parse_value
from ..data.readers.hub import hub_split
from ..data.readers.table import Column
from ..evaluation import metrics
from ..evaluation.evaluator import Metrics
from .base.classifier import Labelled
from .base.sentences import SentenceTask
from .base.text_rows import Texts

HUB_PATH = "nyu-mll/glue"


class Layout(NamedTuple):
    """One task's files. A column's first name is the hub's, and its last that of the TSV files."""

    folder: str
    texts: Sequence[Column]
    classes: Sequence[str]
    label: Column = ("label",)
    metrics: Metrics = metrics.accuracy
    implied_header: Sequence[str] = ()
    dev_suffixes: Sequence[str] = ("",)


_ONE, _TWO = [["sentence"]], [["sentence1"], ["sentence2"]]
_ENTAILMENT = ("entailment", "not_entailment")
LAYOUTS = {
    "cola": Layout(
        folder="CoLA",
        texts=_ONE,
        classes=("unacceptable", "acceptable"),
        metrics=metrics.matthews_correlation,
        implied_header=("source", "label", "mark", "sentence"),
    ),
    "sst2": Layout("SST-2", _ONE, classes=("negative", "positive")),
    "mrpc": Layout(
        folder="MRPC",
        texts=[["sentence1", "#1 String"], ["sentence2", "#2 String"]],
        classes=("not_equivalent", "equivalent"),
        label=["label", "Quality"],
        metrics=metrics.accuracy_and_f1,
    ),
    "stsb": Layout("STS-B", _TWO, (), label=["label", "score"], metrics=metrics.correlations),
    "qqp": Layout(
        folder="QQP",
        texts=[["question1"], ["question2"]],
        classes=("not_duplicate", "duplicate"),
        label=["label", "is_duplicate"],
        metrics=metrics.accuracy_and_f1,
    ),
    "mnli": Layout(
        folder="MNLI",
        texts=[["premise", "sentence1"], ["hypothesis", "sentence2"]],
        classes=("entailment", "neutral", "contradiction"),
        label=["label", "gold_label"],
        dev_suffixes=("_matched", "_mismatched"),
    ),
    "qnli": Layout("QNLI", [["question"], ["sentence"]], classes=_ENTAILMENT),
    "rte": Layout("RTE", _TWO, classes=_ENTAILMENT),
    "wnli": Layout("WNLI", _TWO, classes=_ENTAILMENT[::-1]),
}


class Glue(SentenceTask):
    reads_user_files = False

    @property
    def classes(self) -> Sequence[str]:
        return LAYOUTS[self.name].classes

    @property
    def metrics(self) -> Metrics:
        return LAYOUTS[self.name].metrics

    def read_train(self) -> dict[str, Labelled]:
        files = self._corpora("train", *self._patterns("train.tsv"))
        corpora = {name: self._from_file(file) for name, file in files.items()}
        return corpora or {"train": self._from_hub("train")}

    def read_dev(self) -> dict[str, Labelled]:
        sets = {}
        for suffix in ("",) if self.options.validation_file else LAYOUTS[self.name].dev_suffixes:
            files = self._files("validation", *self._patterns(f"dev{suffix}.tsv"))
            rows = self._from_file(files[0]) if files else self._from_hub(f"validation{suffix}")
            sets[suffix.lstrip("_")] = rows
        return sets

    def read_texts(self, path: Path) -> Iterable[Texts]:
        layout = LAYOUTS[self.name]
        return self._unlabelled(path, layout.texts, layout.implied_header)

    def _patterns(self, name: str) -> list[str]:
        return [name, f"{LAYOUTS[self.name].folder}/{name}"]

    def _from_hub(self, split: str) -> Labelled:
        for row in hub_split(HUB_PATH, self.name, split):
            yield [row[column[0]] for column in LAYOUTS[self.name].texts], row["label"]

    def _from_file(self, path: Path) -> Labelled:
        layout, advice = LAYOUTS[self.name], "; --skip_labels leaves such rows out"
        classes = Classes(self.classes, numbered=True, advice=advice) if self.classes else None
        columns, value = [layout.label, *layout.texts], partial(parse_value, least=0, most=5)
        return self._labelled(path, columns, classes, value, layout.implied_header)
