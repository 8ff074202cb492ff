"""GLUE's tasks, from the hub or from the benchmark's own TSV files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from ..errors import InputError
from .metrics import accuracy_and_f1
from .task import Metrics
from .tsv import read_columns

HUB_PATH = "nyu-mll/glue"


@dataclass(frozen=True)
class GlueTask:
    name: str
    folder: str
    text_columns: dict[str, str]  # the hub's names, and those in the TSV files
    label_column: str
    labels: tuple[str, ...]
    metrics: Metrics

    def read(self, data_dir: Path | None) -> Any:
        if data_dir is None:
            return self._from_hub()
        if (data_dir / self.folder).is_dir():
            data_dir /= self.folder
        files = {"train": "train.tsv", "validation": "dev.tsv"}
        return datasets.DatasetDict({k: self._from_file(data_dir / v) for k, v in files.items()})

    def encode(self, data: Any, tokenizer: Any, max_length: int) -> Any:
        specials = tokenizer.num_special_tokens_to_add(pair=len(self.text_columns) == 2)
        if max_length < (least := specials + len(self.text_columns)):
            raise InputError(f"max_seq_length is {max_length}, but {self.name} needs {least}")

        def tokenize(rows: dict[str, list[Any]]) -> dict[str, Any]:
            texts = (rows[column] for column in self.text_columns)
            tokens = tokenizer(*texts, truncation=True, max_length=max_length)
            return {**tokens, "labels": rows["label"]}

        return data.map(tokenize, batched=True, remove_columns=data["train"].column_names)

    def _from_hub(self) -> Any:
        try:
            data = datasets.load_dataset(HUB_PATH, self.name)
        except Exception as error:  # the hub's client has no common class for being unreachable
            raise InputError(
                f"cannot load {HUB_PATH} from the hub ({error}). To use GLUE's TSV files, "
                f"give their folder as --data_dir"
            ) from error
        return datasets.DatasetDict({split: data[split] for split in ("train", "validation")})

    def _from_file(self, path: Path) -> Any:
        codes, rows = [str(number) for number in range(len(self.labels))], []
        columns = [self.label_column, *self.text_columns.values()]
        for line, (label, *texts) in read_columns(path, columns):
            if label not in codes:
                raise InputError(f"{path}, line {line}: the label {label!r} is not one of {codes}")
            rows.append(dict(zip(self.text_columns, texts, strict=True), label=int(label)))
        if not rows:
            raise InputError(f"{path} has 0 rows under its header, and needs at least 1")
        return datasets.Dataset.from_list(rows)


MRPC = GlueTask(
    "mrpc",
    "MRPC",
    {"sentence1": "#1 String", "sentence2": "#2 String"},
    "Quality",
    ("not_equivalent", "equivalent"),
    accuracy_and_f1,
)
