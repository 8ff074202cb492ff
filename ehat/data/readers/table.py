"""Reads named columns from a table of any format, as text."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...types import Record
from ..data_file import data_file
from .records import is_blank, parquet_file, read_records
from .sheets import TITLE_LINES, Line, read_sheet

Column = Sequence[str]  # the names that it may have


class Row(NamedTuple):
    where: str  # the file and the line, for messages
    values: list[str]


class MissingColumn(InputError):
    pass


def has_columns(path: Path, columns: Sequence[Column]) -> bool:
    try:
        return bool(next(read_table(path, columns, with_lists=True)))
    except MissingColumn:
        return False


def first_rows(path: Path, usual: Column, count: int = 500) -> dict[str, list[str]]:
    """Each column's first cells, by its name. Lines of a single cell above them are a title."""
    if data_file(path).has_records:
        filled = (record for _, record in read_records(path) if not is_blank(record))
        records = [*islice(filled, count)]
    else:
        lines = islice(_sheet(path, [usual]), TITLE_LINES + count)
        rows = [fields for _, fields in lines if any(fields)]
        if len(widths := {len(fields) for fields in rows[len(rows) // 2 :]}) == 1 < max(widths):
            rows = [*dropwhile(lambda fields: sum(map(bool, fields)) < 2, rows)]
        names = [name.strip() for fields in rows[:1] for name in fields]
        records = [dict(zip(names, fields, strict=False)) for fields in rows[1 : 1 + count]]
    if not records:
        raise InputError(f"{path} has 0 rows, and needs at least 1")
    return {name: [_as_text(row.get(name)) for row in records] for name in records[0] if name}


def list_in(cell: str, where: str) -> list[str] | None:
    """A cell's items, if it is a list as JSON or Python writes one."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        items = _python_list(cell)
    if items is None or not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f'{where}: {cell[:60]} is not a list of texts, such as ["a", "b"]')
    return [str(item) for item in items]


def _python_list(cell: str) -> list[object] | None:
    if re.search(r"""['"]\s+['"]""", cell):  # NumPy leaves out commas, and Python would join items
        return None
    try:
        items = ast.literal_eval(cell)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return items if isinstance(items, list) else None


def read_table(
    path: Path,
    columns: Sequence[Column],
    implied_header: Sequence[str] = (),
    with_lists: bool = False,
    keeps_empty: bool = False,
) -> Iterator[Row]:
    """Each row's cells in those columns. Blank lines, and a title above the header, are skipped. A
    file without a header has any `implied_header`. `with_lists` takes a list as a cell, in JSON.

    A null is an empty cell. `keeps_empty` gives even a record that has nothing else, so that
    results line up with the rows."""
    if data_file(path).has_records or data_file(path).format == "squad":
        rows = _record_rows(path, columns, with_lists, keeps_empty)
    else:
        rows = _sheet_rows(path, columns, implied_header, keeps_empty)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} has 0 rows, and needs at least 1")
    yield first
    yield from rows


def spelling(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _matches(header: Sequence[str], column: Column) -> list[int]:
    exact = [place for place, name in enumerate(header) if name == column[0]]
    wanted = set(map(spelling, column))
    return exact or [place for place, name in enumerate(header) if spelling(name) in wanted]


def _places(header: Sequence[str], columns: Sequence[Column], where: str) -> list[int]:
    matches = [_matches(header, column) for column in columns]
    for column, places in zip(columns, matches, strict=True):
        if len(places) != 1:
            raise (InputError if places else MissingColumn)(
                f"{where}: there must be one column {' or '.join(map(repr, column))}, but there "
                f"are {len(places)}; the columns are {[name[:60] for name in header[:20]]}"
            )
    return [place for (place,) in matches]


def whole_rows(path: Path, column: Column) -> Iterator[tuple[str, Record]]:
    """Each row of a table that has the `column`, with all its named cells."""
    if data_file(path).has_records:
        yield from read_records(path)
        return
    (_, header), unit = next(lines := _sheet(path, [column])), data_file(path).unit
    for number, fields in lines:
        cells = zip(map(str.strip, header), fields, strict=False)
        yield f"{path}, {unit} {number}", {name: cell for name, cell in cells if name}


def _sheet(path: Path, columns: Sequence[Column], implied_width: int = 0) -> Iterator[Line]:
    def finds(names: Sequence[str]) -> list[bool]:
        return [bool(_matches(names, column)) for column in columns]

    return read_sheet(data_file(path), finds, implied_width)


def _sheet_rows(
    path: Path, columns: Sequence[Column], implied_header: Sequence[str], keeps_empty: bool
) -> Iterator[Row]:
    lines, unit = _sheet(path, columns, len(implied_header)), data_file(path).unit
    number, header = first = next(lines, (1, []))
    if implied_header and not all(_matches(header, column) for column in columns):
        lines, header = chain([first], lines) if header else lines, list(implied_header)
    places = _places(header, columns, f"{path}, {unit} {number}")
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    for number, fields in lines:
        if not any(fields) and not (keeps_empty and width == 1):
            continue
        where = f"{path}, {unit} {number}"
        if len(fields) < width or any(map(str.strip, fields[len(header) :])):
            raise InputError(f"{where}: the row has {len(fields)} fields, the header {width}")
        yield Row(where, [fields[place].strip() for place in places])


def _record_rows(
    path: Path, columns: Sequence[Column], with_lists: bool, keeps_empty: bool
) -> Iterator[Row]:
    names = None
    if data_file(path).format == "parquet":
        with parquet_file(path) as file:
            header = file.schema_arrow.names
        names = [header[place] for place in _places(header, columns, str(path))]
    for where, record in read_records(path, names):
        items, places = list(record.items()), _places(list(record), columns, where)
        if keeps_empty or not is_blank(record):
            yield Row(where, [_cell(*items[place], where, with_lists) for place in places])


def _cell(name: str, value: object, where: str, with_lists: bool) -> str:
    if with_lists and isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{where}: {name} is a {type(value).__name__}, not text or a number")
    if re.search("[\ud800-\udfff]", text := _as_text(value)):
        raise InputError(f"{where}: {name} holds half of a Unicode surrogate pair")
    return text


def _as_text(value: object) -> str:
    return "" if value is None or value != value else str(value).strip()
