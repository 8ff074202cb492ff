"""Sentences of words with tags, from CoNLL files and from tables of lists."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ..data_file import data_file
from .table import Column, has_columns, list_in, read_table
from .text_files import numbered_lines

# O, or a prefix with or without a type
SCHEME = re.compile(r"O|(?P<prefix>[BIMESLU])(?:[-_](?P<type>\S.*))?")
_SURVEYED_LINES = 100_000


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    places: Sequence[str]  # each word's file and line, for messages


def holds_lists(path: Path) -> bool:
    """Whether it is a table of lists, rather than CoNLL, which may look like one between tabs."""
    return data_file(path).is_table and path.suffix.lower() not in (".tsv", ".txt")


def read_sentences(path: Path, words: Column, tags: Column | None) -> list[Sentence]:
    """The sentences of a table or of CoNLL, in which the `tags` may be a column's number."""
    rows = _from_table(path, words, tags) if holds_lists(path) else _from_conll(path, tags)
    if not (sentences := list(rows)):
        raise InputError(f"{path} has 0 sentences, and needs at least 1")
    return sentences


def is_conll(path: Path, tags: Collection[str] = ()) -> bool:
    """Whether most lines end in a usual tag or in one of `tags`, and so are no plain texts."""
    if holds_lists(path) or data_file(path).format == "squad":
        return False
    lines = dropwhile(lambda fields: not fields, (fields for _, fields in _lines(path)))
    sample = [*islice(lines, 500)]
    ends = [fields[-1] for fields in sample if fields]
    # A table's classes may be lone letters too, but it has no blank lines between sentences.
    has_sentences = any(not before and after for before, after in pairwise(sample))
    usual = {x for x in ends if SCHEME.fullmatch(x) and (len(x) > 1 or x == "O" or has_sentences)}
    return sum(x in tags or x in usual for x in ends) > len(ends) / 2


def outer_tags_column(path: Path, known: Collection[str] = ()) -> int | None:
    """The number of the outermost tags' column, where the last columns hold entities within
    entities, as GermEval's do. A column of chunks has other types than the entities."""

    def types_of(tags: Iterable[str]) -> list[str]:
        return [x["type"] for x in map(SCHEME.fullmatch, tags) if x and x["prefix"]]

    rows = [*islice((fields for _, fields in _lines(path) if fields), _SURVEYED_LINES)]
    *earlier, last = [*zip(*rows, strict=False)] or [()]
    inner, outer = types_of(last), None
    for number, column in reversed([*enumerate(earlier, 1)][1:]):
        types = types_of(column)
        is_related = {*types} & {*inner, *types_of(known)}
        if not all(map(SCHEME.fullmatch, column)) or not is_related or len(types) < len(inner):
            break
        inner, outer = types, number
    return outer


def has_words(path: Path, words: Column) -> bool:
    """Whether a file that lacks CoNLL's tags holds words, rather than whole texts in a table."""
    if not holds_lists(path):
        return not data_file(path).is_table
    if not has_columns(path, [words]):
        return False
    (cell,) = next(read_table(path, [words], with_lists=True)).values
    return cell.startswith("[") and cell.endswith("]")


def _from_table(path: Path, words: Column, tags: Column | None) -> Iterator[Sentence]:
    columns = [words, *([tags] if tags else [])]
    for where, cells in read_table(path, columns, with_lists=True):
        lists = []
        for column, cell in zip(columns, cells, strict=True):
            if (items := list_in(cell, where)) is None:
                raise InputError(f"{where}: {column[0]} must be a list, with an item for each word")
            lists.append(items)
        if len(lists[0]) != len(lists[-1]):
            raise InputError(f"{where}: there are {len(lists[0])} tokens, but {len(lists[1])} tags")
        if lists[0] or tags is None:
            stripped = [tag.strip() for tag in lists[1]] if tags else []
            yield Sentence(lists[0], stripped, [where] * len(lists[0]))


def _from_conll(path: Path, tags: Column | None) -> Iterator[Sentence]:
    """Sentences with a line for each word, which comes first or after its number."""
    groups = groupby(_lines(path), key=lambda line: bool(line[1]))
    sentences = [list(lines) for has_fields, lines in groups if has_fields]
    width = len(sentences[0][0][1]) if sentences else 0
    is_numbered = width > 2 and all(
        fields[0] == str(place)
        for lines in sentences[:20]
        for place, (_, fields) in enumerate(lines, 1)
    )
    word_place, tag_place, least_width = int(is_numbered), -1, 1 if tags is None else 2
    if tags and tags[0].isdecimal():
        tag_place = int(tags[0]) - 1
        if not 1 <= tag_place < width:
            raise InputError(f"{path} has {width} columns, so its tags are not in column {tags[0]}")
    for lines in sentences:
        for number, fields in lines:
            if len(fields) != width or width < least_width or not fields[word_place]:
                needed = f"{width} fields, as the first has" if width > 1 else "a word and its tag"
                raise InputError(f"{path}, line {number}: {fields[:6]} should be {needed}")
        words = [fields[word_place] for _, fields in lines]
        labels = [] if tags is None else [fields[tag_place] for _, fields in lines]
        yield Sentence(words, labels, [f"{path}, line {number}" for number, _ in lines])


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields, of which one that ends a sentence has none. Only spaces and
    tabs part them, never a no-break space inside a word."""
    is_inside = False
    for number, line in numbered_lines(path):
        text = line.rstrip(" \t\n")
        if not is_inside and re.match(r"# ?\w[\w. ]* ?= |# newdoc|# newpar", text):
            continue
        is_inside = bool(text.strip()) and not text.lstrip().startswith("-DOCSTART-")
        fields = re.split(" *\t[ \t]*" if "\t" in text else " +", text.lstrip(" "))
        yield number, fields if is_inside else []
