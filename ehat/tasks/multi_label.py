"""Any number of labels for each row: in a column each, or listed in one cell."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ..data.examples import Examples
from ..data.label_text import Classes, class_key, class_name
from ..data.readers.table import Column, has_columns, list_in, read_table
from ..errors import InputError
from ..evaluation import metrics
from ..evaluation.dev_set import DevSet
from ..types import Config, Prediction, Record, Tokenizer
from .base.class_ids import is_multi_label
from .base.named_outputs import NamedOutputs
from .base.task import Loaded
from .base.text_rows import Texts, class_layer

_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), True)
_MARKS |= dict.fromkeys(("0", "false", "no", "n", ""), False)
_Row = tuple[str, Texts, list[str]]  # where it is, its texts, and the labels that apply


class MultiLabel(NamedOutputs):
    kind = "a multi-label classifier"
    finds_label_columns = True
    unlabelled_target = "source_labels"

    @property
    def class_columns(self) -> Sequence[str]:
        named = self.options.label_column
        return [named, "labels", "tags"] if named == "label" else [named]

    def model_options(self) -> Record:
        return super().model_options() | {"problem_type": "multi_label_classification"}

    def has_matching_head(self, config: Config) -> bool:
        return is_multi_label(config)

    def listed_names(self) -> Sequence[str]:
        return self.options.labels or self.options.label_columns

    def names_in_training(self) -> list[str]:
        known, spellings = Classes(self.names, numbered=False), dict[str, str]()
        for where, _, labels in self._training_rows():
            for label in labels:
                place = known.find(label)
                name = class_name(label) if place is None else self.names[place]
                if (first := spellings.setdefault(class_key(name), name)) != name:
                    raise InputError(
                        f"{where}: the label {name!r} is spelt {first!r} elsewhere. If they are "
                        f"one label, list the labels with --labels"
                    )
        return sorted(spellings.values())

    def _with_new_head(self, loaded: Loaded[Tokenizer], name: str) -> Loaded[Tokenizer]:
        """Starts the head's bias at each label's log-odds. Otherwise the first updates bend the
        whole encoder to say that most labels are rare."""
        loaded = super()._with_new_head(loaded, name)
        if (bias := class_layer(loaded.model).bias) is not None:
            applies = torch.from_numpy(self._applying(self._training_rows()))
            bias.detach().copy_(((applies.sum(0) + 1) / (len(applies) + 2)).logit())
        return loaded

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        (file,) = self._files("validation")
        return {"": DevSet(self._examples(file, tokenizer), metrics.label_f1s, constant={})}

    def _prediction(self, logits: torch.Tensor) -> Prediction:
        probabilities = dict(zip(self.names, logits.sigmoid().tolist(), strict=True))
        labels = [name for name, probability in probabilities.items() if probability > 0.5]
        return {"labels": labels, "probabilities": probabilities}

    def _training_rows(self) -> list[_Row]:
        return [row for file in self._files("train") for row in self._rows(file)]

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Examples:
        rows = self._rows(path)
        labelled = zip((texts for _, texts, _ in rows), self._applying(rows), strict=True)
        return self._with_labels(labelled, tokenizer)

    def _applying(self, rows: Sequence[_Row]) -> np.ndarray:
        known = Classes(self.names, numbered=not any(name.isdecimal() for name in self.names))
        table = np.zeros((len(rows), len(self.names)), bool)
        for applies, (where, _, labels) in zip(table, rows, strict=True):
            applies[[known.parse(label, where) for label in labels]] = True
        return table

    def _rows(self, path: Path) -> list[_Row]:
        """A file's rows. Without either flag, a trained model's labels may be the columns."""
        texts, cell = self._text_columns(), self.class_columns
        names = self.options.label_columns
        if not names and not has_columns(path, [cell, *texts]):
            is_wide = self.names and has_columns(path, [*([name] for name in self.names), *texts])
            names = self.names if is_wide else ()
        reader = _marked(path, texts, names) if names else _listed(path, [cell, *texts], self.names)
        rows = list(reader)
        if not any(any(row_texts) for _, row_texts, _ in rows):
            raise InputError(f"{path} has no text in any row; check --text_columns")
        return rows


def _marked(path: Path, texts: Sequence[Column], names: Sequence[str]) -> Iterator[_Row]:
    """The rows of a table with a column for each label."""
    for where, values in read_table(path, [*texts, *([name] for name in names)]):
        labels = []
        for name, cell in zip(names, values[len(texts) :], strict=True):
            if (applies := _MARKS.get(class_name(cell).casefold())) is None:
                raise InputError(f"{where}: {name} is {cell[:60]!r}, but must be 1 or 0")
            if applies:
                labels.append(name)
        yield where, values[: len(texts)], labels


def _listed(path: Path, columns: Sequence[Column], known: Sequence[str]) -> Iterator[_Row]:
    """The rows of a table that lists labels. It has one separator, so a label may hold another."""
    rows = list(read_table(path, columns, with_lists=True))
    plain = [cell for _, (cell, *_) in rows if not cell.startswith("[") and cell not in known]
    separator = next((mark for mark in ";|" if any(mark in cell for cell in plain)), ",")
    for where, (cell, *texts) in rows:
        items = [cell] if cell in known else list_in(cell, where)
        labels = [item.strip() for item in (cell.split(separator) if items is None else items)]
        if len(labels) > 2 and {*map(class_name, labels)} <= {"0", "1"}:
            raise InputError(f"{where}: the cell must list the labels that apply, not 1s and 0s")
        yield where, texts, [label for label in labels if label]
