"""Completes what a user says of their own files: the columns, and the rows to hold out."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ..data.columns import DOCUMENTS, QUERIES, WORDS, find_columns, label_spellings
from ..data.data_file import data_file
from ..data.options import DataOptions
from ..data.readers.chat_records import holds_conversations
from ..data.readers.table import first_rows, has_columns, spelling
from ..data.readers.tag_files import holds_lists, is_conll, outer_tags_column
from ..data.splitting import Split, has_the_same_rows, split_file, stored_split
from ..data.text_blocks import text_column
from ..errors import InputError, notify, say
from ..types import Record

TABLE_TASKS = ("text", "multilabel", "embed", "rerank")
OWN_FILE_TASKS = (*TABLE_TASKS, "tag", "clm", "mlm", "squad", "squad_v2")


def missing_columns(
    task: str, data: DataOptions, path: Path, needs_label: bool = True, tags: Collection[str] = ()
) -> Record:
    """The flags for the columns that the task would not find by itself. `tags` are the model's."""
    found: Record = {}
    lacks_label = needs_label and data.label_column == "label"
    if task == "tag" and lacks_label and is_conll(path, tags):
        if column := outer_tags_column(path, [*tags, *data.labels]):
            found["label_column"] = str(column)
    elif task in TABLE_TASKS and data_file(path).is_table and path.is_file():
        lacks_texts = not data.text_columns and (
            not has_columns(path, _usual_texts(task))
            or has_columns(path, [["text"], ["text_pair"]])
        )
        lacks_label = lacks_label and task == "text" and not has_columns(path, [["label"]])
        if lacks_texts or lacks_label:
            columns = find_columns(path, data.text_columns, task == "rerank")
            found |= {"text_columns": tuple(columns.texts)} if lacks_texts else {}
            found |= {"label_column": columns.only_label(path)} if lacks_label else {}
    if found:
        notify(f"in {path.name}, " + "; ".join(f"{key} is {x!r}" for key, x in found.items()))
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
    split = split_file(path, task, column, parts, seed, home, label, most_bytes, data.text_columns)
    say(str(split))
    return split


def earlier_split(task: str, data: DataOptions, path: Path, folder: Path) -> Split | None:
    """The one in that folder, if it is of this file. Work that has begun must keep its rows."""
    if not (split := stored_split(path, folder)):
        return None
    column = _text_column(task, data, path)
    with suppress(InputError):  # a file of another kind
        return split if has_the_same_rows(split, task, column, data.text_columns) else None
    return None


def _text_column(task: str, data: DataOptions, path: Path) -> str | None:
    if task in (*TABLE_TASKS, "squad", "squad_v2") and data_file(path).is_table:
        usual = ["context"] if "squad" in task else _usual_texts(task)[0]
        return _column(path, data.text_columns[:1] or usual)
    if task == "tag" and holds_lists(path):
        return _column(path, data.text_columns[:1] or [*WORDS, "text"])
    if task == "mlm" or (task == "clm" and not holds_conversations(path, data.text_columns)):
        return text_column(path, next(iter(data.text_columns), None))
    return None


def _usual_texts(task: str) -> list[Sequence[str]]:
    return [QUERIES, DOCUMENTS] if task == "rerank" else [["text"]]


def _column(path: Path, names: Sequence[str]) -> str:
    header = {*map(spelling, first_rows(path, names, 1))}
    return next((name for name in names if spelling(name) in header), names[0])
