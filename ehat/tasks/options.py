"""Where a task's data is, and how to read it. Each field is also a flag."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DataOptions(Settings):
    data_dir: str | None = setting(None, "a folder with the task's files, instead of the hub")
    train_file: Sequence[str] = setting((), "training files; each is a corpus of its own")
    validation_file: str | None = setting(None, "the file to score on")
    text_columns: Sequence[str] = setting((), "task text: one or two columns")
    label_column: str = setting("label", "task text: the column to predict")
    labels: Sequence[str] = setting((), "task text: the classes; by default those that occur")
    problem_type: str = setting(
        "auto",
        "task text: auto is regression if a label is a number with a fraction",
        choices=("auto", "classification", "regression"),
    )
    assin_target: str = setting(
        "both", "ASSIN: what to predict", choices=("entailment", "similarity", "both")
    )
    doc_stride: int = setting(128, "SQuAD: tokens that windows share; at most half of one", 0)

    def stored(self) -> dict[str, Any]:
        """With absolute paths, so that a run finds its data from anywhere."""

        def absolute(path: str | None) -> str | None:
            return path and str(Path(path).absolute())

        return asdict(self) | {
            "data_dir": absolute(self.data_dir),
            "train_file": [absolute(path) for path in self.train_file],
            "validation_file": absolute(self.validation_file),
        }
