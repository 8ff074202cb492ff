"""ASSIN 1 and 2: entailment and similarity of Portuguese sentence pairs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ..data.label_text import Classes, parse_value
from ..data.readers.hub import hub_split
from ..errors import InputError
from ..evaluation import metrics
from ..evaluation.evaluator import Metrics
from ..models.heads.classification import SupernetForClassificationAndRegression
from ..models.supernet import Supernet
from .base.classifier import Label, Labelled
from .base.sentences import SentenceTask
from .base.text_rows import Texts

HUB_PATHS = {"assin": ("nilc-nlp/assin", "full"), "assin2": ("nilc-nlp/assin2", None)}
_CLASSES = ("None", "Entailment", "Paraphrase")  # in the hub's order; ASSIN 2 has the first two


def _both_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    entailment = metrics.accuracy_and_macro_f1(logits[:, :-1], labels[:, 0].astype(int))
    return entailment | metrics.correlations(logits[:, -1:], labels[:, 1])


class Assin(SentenceTask):
    reads_user_files = False

    @property
    def classes(self) -> Sequence[str]:
        count = 3 if self.name == "assin" else 2
        return () if self.options.assin_target == "similarity" else _CLASSES[:count]

    @property
    def has_value(self) -> bool:
        return self.options.assin_target != "entailment"

    @property
    def model_class(self) -> type[Supernet]:  # type: ignore[override]
        has_both = self.classes and self.has_value
        return SupernetForClassificationAndRegression if has_both else SentenceTask.model_class

    @property
    def metrics(self) -> Metrics:
        if not self.classes:
            return metrics.correlations
        return _both_metrics if self.has_value else metrics.accuracy_and_macro_f1

    def read_train(self) -> dict[str, Labelled]:
        files = self._corpora("train", f"{self.name}-*train*.xml")
        corpora = {name: self._from_file(file) for name, file in files.items()}
        return corpora or {"train": self._from_hub("train")}

    def read_dev(self) -> dict[str, Labelled]:
        files = self._files("validation", f"{self.name}-*dev.xml")
        return {"": chain(*map(self._from_file, files)) if files else self._from_hub("validation")}

    def read_texts(self, path: Path) -> Iterable[Texts]:
        if path.suffix.lower() == ".xml":
            return (texts for _, texts, _ in _pairs(path))
        return self._unlabelled(path, [["premise", "t"], ["hypothesis", "h"]])

    def _label(self, entailment: float, similarity: float) -> Label:
        if not self.classes:
            return similarity
        return (entailment, similarity) if self.has_value else entailment

    def _from_hub(self, split: str) -> Labelled:
        for row in hub_split(*HUB_PATHS[self.name], split):
            label = self._label(row["entailment_judgment"], row["relatedness_score"])
            yield [row["premise"], row["hypothesis"]], label

    def _from_file(self, path: Path) -> Labelled:
        classes = Classes(self.classes, numbered=False)
        for where, texts, pair in _pairs(path):
            name, value = (pair.get(key, "").strip() for key in ("entailment", "similarity"))
            entailment = classes.parse(name, where) if self.classes else 0
            similarity = parse_value(value, where, least=1, most=5) if self.has_value else 0
            yield texts, self._label(entailment, similarity)


def _pairs(path: Path) -> Iterator[tuple[str, Texts, ElementTree.Element]]:
    try:
        pairs = list(ElementTree.parse(path).iter("pair"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {error}") from error
    if not pairs:
        raise InputError(f"{path} has no <pair> element")
    for number, pair in enumerate(pairs, 1):
        where, texts = f"{path}, pair {pair.get('id', number)}", []
        for tag in "th":
            if (element := pair.find(tag)) is None:
                raise InputError(f"{where} has no <{tag}> element")
            texts.append("".join(element.itertext()).strip())
        yield where, texts, pair
