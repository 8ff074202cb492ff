"""Texts for embedders and rerankers: alone, in pairs, or in pairs with a score."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ..data_file import data_file
from ..label_text import class_name, parse_value
from . import squad_files
from .table import Column, Row, has_columns, read_table
from .text_files import holds_lines, numbered_lines


class TextRows(NamedTuple):
    texts: list[Sequence[str]]  # one or two in each row
    scores: list[float] | None = None

    @property
    def are_pairs(self) -> bool:
        return len(self.texts[0]) == 2


def read_rows(
    path: Path,
    columns: Sequence[Column],
    label: str | None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> TextRows:
    """Reads lines, SQuAD's answerable questions with their paragraphs, or a table. Its pairs are
    scored if it has the column `label`, which it may lack only by default. None ignores it."""
    rows = _read(path, columns, label, bounds)
    if not any(text for texts in rows.texts for text in texts):
        raise InputError(f"{path} has no text")
    return rows


def _read(
    path: Path, columns: Sequence[Column], label: str | None, bounds: tuple[float, float]
) -> TextRows:
    if holds_lines(path):
        return TextRows([[text] for _, line in numbered_lines(path) if (text := line.strip())])
    if data_file(path).format == "squad" or (len(columns) == 2 and squad_files.has_answers(path)):
        questions = squad_files.read_questions(path)
        return TextRows([(q.text.strip(), q.context.strip()) for q in questions if q.answers])
    score = ["label", "score"] if label == "label" else [str(label)]
    is_plain = label is None or len(columns) == 1
    if is_plain or (label == "label" and not has_columns(path, [*columns, score])):
        return TextRows([row.values for row in _whole(read_table(path, columns))])
    rows = list(_whole(read_table(path, [*columns, score])))
    truths = {"true": "1", "false": "0"}
    cells = ((where, truths.get(class_name(row[2]), row[2])) for where, row in rows)
    scores = [parse_value(cell, where, *bounds) for where, cell in cells]
    return TextRows([row[:2] for _, row in rows], scores)


def _whole(rows: Iterable[Row]) -> Iterator[Row]:
    """Refuses half a pair, as in a spreadsheet's row of totals, which would be learned as whole."""
    for row in rows:
        if not all(row.values[:2]):
            raise InputError(f"{row.where}: a text of the pair is empty")
        yield row


def numbered(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """The different texts, and each one's number among them."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return list(numbers), [numbers[text] for text in texts]
