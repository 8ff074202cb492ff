"""Completes what a user says of their own files: the columns, and the rows to hold out."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..errors import say
from ..tasks import DataOptions
from ..tasks.columns import DOCUMENTS, QUERIES, TABLE_SUFFIXES, WORDS, find_columns, label_spellings
from ..tasks.pair_files import is_squad
from ..tasks.splitting import Split, has_the_same_rows, split_file, stored_split
from ..tasks.table import first_rows, has_columns, spelling
from ..tasks.tag_files import TABLE_SUFFIXES as TAG_TABLES
from ..types import Record

TABLE_TASKS = ("text", "multilabel", "embed", "rerank")
OWN_FILE_TASKS = (*TABLE_TASKS, "tag", "clm", "mlm", "squad", "squad_v2")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not is_squad(path)


def missing_columns(task: str, data: DataOptions, path: Path) -> Record:
    """The flags for the columns that the task would not find by itself."""
    if task not in TABLE_TASKS or not is_table(path):
        return {}
    named = data.text_columns
    lacks_texts = not named and not has_columns(path, _usual_texts(task))
    # Without a validation file, this was refused in every release, so no run's meaning changes.
    is_new = not data.validation_file and not data.data_dir
    lacks_texts |= not named and is_new and has_columns(path, [["text"], ["text_pair"]])
    lacks_label = task == "text" and data.label_column == "label"
    lacks_label = lacks_label and not has_columns(path, [["label"]])
    if not lacks_texts and not lacks_label:
        return {}
    columns = find_columns(path, data.text_columns, task == "rerank")
    found: Record = {"text_columns": tuple(columns.texts)} if lacks_texts else {}
    found |= {"label_column": columns.only_label(path)} if lacks_label else {}
    say(f"In {path.name}, " + "; ".join(f"{key} is {x!r}" for key, x in found.items()) + ".")
    return found


def held_out(
    task: str,
    data: DataOptions,
    path: Path,
    parts: Sequence[str],
    seed: int,
    home: Path,
    teaches: bool = True,
    most_bytes: float = math.inf,
) -> Split:
    """`teaches` says that the labels will be learned, so that no class may go missing."""
    column, label = _text_column(task, data, path), None
    if teaches and task in ("text", "multilabel", "tag") and column:
        label = _column(path, label_spellings(task, data.label_column))
        label = label if has_columns(path, [[label]]) else None
    elif teaches and task == "tag":
        label = data.label_column
    say(str(split := split_file(path, task, column, parts, seed, home, label, most_bytes)))
    return split


def earlier_split(task: str, data: DataOptions, path: Path, folder: Path) -> Split | None:
    """The one in that folder, if it is of this file. Work that has begun must keep its rows."""
    if not (split := stored_split(path, folder)):
        return None
    if any(file.suffix != path.suffix for file in split.files.values()):
        return None
    return split if has_the_same_rows(split, task, _text_column(task, data, path)) else None


def _text_column(task: str, data: DataOptions, path: Path) -> str | None:
    if task in (*TABLE_TASKS, "squad", "squad_v2") and is_table(path):
        usual = ["context"] if "squad" in task else _usual_texts(task)[0]
        return _column(path, data.text_columns[:1] or usual)
    if task == "tag" and path.suffix.lower() in TAG_TABLES:
        return _column(path, data.text_columns[:1] or [*WORDS, "text"])
    return None


def _usual_texts(task: str) -> list[Sequence[str]]:
    return [QUERIES, DOCUMENTS] if task == "rerank" else [["text"]]


def _column(path: Path, names: Sequence[str]) -> str:
    header = {*map(spelling, first_rows(path, names, 1))}
    return next((name for name in names if spelling(name) in header), names[0])
