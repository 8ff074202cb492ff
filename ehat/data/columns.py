"""Finds a table's texts and its labels, where there is one sensible reading."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .data_file import data_file
from .readers.table import first_rows, spelling

# What the tasks look for by themselves.
WORDS = ("tokens", "words")
QUERIES, DOCUMENTS = ("query", "question"), ("document", "passage", "context")
_TEXTS = ("text", "sentence", "review", "content", "comment", "message", "tweet")
_NUMBERED = ("sentence", "sentence ", "text", "text ", "question", "question ")
_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in _NUMBERED),
    *(("text", "text pair"), ("text a", "text b"), ("premise", "hypothesis")),
    *product(QUERIES, (*DOCUMENTS, "sentence")),
    ("anchor", "positive"),
)
_ABOUT_A_TEXT = ("sentiment", "intent", "topic")
_LABELS = ("labels", "gold label", "class", "category", "target", "score", *_ABOUT_A_TEXT)
# Two words, or some letters of a script that has no spaces.
_PROSE = re.compile(r"[^\W\d_]{2}.*\s.*[^\W\d_]|[\u0e00-\u0eff\u2e80-\ud7ff]{4}", re.DOTALL)
_MOST_CLASSES, _LONGEST_NAME = 50, 5  # the latter in words


class Columns(NamedTuple):
    texts: Sequence[str]
    labels: Sequence[str]  # the candidates
    labels_are_named: bool  # as such, and not only of few values

    def only_label(self, path: Path) -> str:
        if len(self.labels) != 1:
            why = f"any of {[*self.labels]} could hold them" if self.labels else "it shows none"
            raise InputError(
                f"the labels' column in {path} is needed, but {why}; give --label_column"
            )
        return self.labels[0]


def find_columns(path: Path, texts: Sequence[str] = (), are_pairs: bool = False) -> Columns:
    """Finds them by their usual names, or else by what they hold. The user has named `texts`."""
    table = first_rows(path, [*_TEXTS, *(first for first, _ in _PAIRS), *texts])
    texts = texts or _texts(table, path, are_pairs)
    rest = [name for name in table if spelling(name) not in map(spelling, texts)]
    named = [name for name in rest if spelling(name) == "label"]
    named = named or [name for name in rest if spelling(name) in _LABELS]
    labels = named or [name for name in rest if _holds_classes(table[name])]
    return Columns(texts, labels, labels_are_named=bool(named))


def _texts(table: dict[str, list[str]], path: Path, are_pairs: bool) -> list[str]:
    names = {spelling(name): name for name in table}
    pairs = [[names[name] for name in pair] for pair in _PAIRS if names.keys() >= {*pair}]
    if len(pairs) == 1:
        return pairs[0]
    usual = [names[name] for name in _TEXTS if name in names]
    if not are_pairs and (len(usual) == 1 or "text" in names):
        return usual[:1]
    prose = [name for name, cells in table.items() if _holds_prose(cells)]
    if len(prose) != (2 if are_pairs else 1):
        why = f"{prose} all hold texts" if len(prose) > 1 else f"its columns are {[*table][:20]}"
        raise InputError(f"in {path}, {why}; name the model's input with --text_columns")
    if any(len(name.split()) > _LONGEST_NAME for name in prose):
        raise InputError(f"{path} seems to begin with a text; give it a header, such as text,label")
    return prose


def _holds_prose(cells: Sequence[str]) -> bool:
    share = sum(bool(_PROSE.search(cell[:200])) for cell in cells) / len(cells)
    return share >= 0.5 and not _holds_classes(cells)


def _holds_classes(cells: Sequence[str]) -> bool:
    is_short = all(len(cell.split()) <= _LONGEST_NAME for cell in cells)
    return is_short and 2 <= len({*cells}) <= min(_MOST_CLASSES, len(cells) / 2)


def column_of(path: Path, names: Sequence[str]) -> str | None:
    """The first of the names that a table has, or else the first. None for any other file."""
    if not data_file(path).is_table:
        return None
    header = {*map(spelling, first_rows(path, names, count=1))}
    return next((name for name in names if spelling(name) in header), names[0])
