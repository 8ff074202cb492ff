"""Reads named columns from CSV, TSV, JSON lines and Parquet files, as text."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..types import Record
from .text_files import json_objects, open_text

Column = Sequence[str]  # the names that it may have
_Line = tuple[int, list[str]]

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
MAX_FIELD_LENGTH = 2**24
_TITLE_LINES = 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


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
    suffix, records = path.suffix.lower(), list[Record]()
    if suffix == ".parquet":
        with _parquet_file(path) as file:
            records = next((batch.to_pylist() for batch in file.iter_batches(count)), [])
    elif suffix in JSON_SUFFIXES:
        records = [record for _, record in islice(json_objects(path), count)]
    else:
        lines = _lines(path, *_layout(path, [usual], ()))
        rows = [fields for _, fields in islice(lines, _TITLE_LINES + count)]
        if len(widths := {len(fields) for fields in rows[len(rows) // 2 :]}) == 1 < max(widths):
            rows = [*dropwhile(lambda fields: sum(map(bool, fields)) < 2, rows)]
        names = [name.strip() for fields in rows[:1] for name in fields]
        records = [dict(zip(names, fields, strict=False)) for fields in rows[1 : 1 + count]]
    if not records:
        raise InputError(f"{path} has 0 rows, and needs at least 1")
    return {
        name: [str(row.get(name, "")).strip() for row in records] for name in records[0] if name
    }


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
) -> Iterator[Row]:
    """Blank rows, and a title above the header, are skipped. A file without a header has the
    `implied_header`, if there is one. `with_lists` takes a list as a cell, in JSON."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        rows = _parquet_rows(path, columns, with_lists)
    elif suffix in JSON_SUFFIXES:
        rows = _json_rows(path, columns, with_lists)
    else:
        rows = _delimited_rows(path, columns, implied_header)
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
    found = [_matches(header, column) for column in columns]
    for column, places in zip(columns, found, strict=True):
        if len(places) != 1:
            raise (InputError if places else MissingColumn)(
                f"{where}: there must be one column {' or '.join(map(repr, column))}, but there "
                f"are {len(places)}; the columns are {[name[:60] for name in header[:20]]}"
            )
    return [place for (place,) in found]


def _delimited_rows(
    path: Path, columns: Sequence[Column], implied_header: Sequence[str]
) -> Iterator[Row]:
    lines = _lines(path, *_layout(path, columns, implied_header))
    number, header = first = next(lines, (1, []))
    is_headless = implied_header and not all(_matches(header, column) for column in columns)
    if is_headless:
        lines, header = chain([first], lines) if header else lines, list(implied_header)
    places = _places(header, columns, f"{path}, line {number}")
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    for number, fields in lines:
        where = f"{path}, line {number}"
        if len(fields) < width or any(map(str.strip, fields[len(header) :])):
            raise InputError(f"{where}: the row has {len(fields)} fields, the header {width}")
        yield Row(where, [fields[place].strip() for place in places])


def _layout(
    path: Path, columns: Sequence[Column], implied_header: Sequence[str]
) -> tuple[str, int]:
    """The separator, and the lines before the header. The header is the first line that has all
    the wanted columns. Without one, it is the first line, cut into the most columns."""
    with open_text(path) as file:
        found = (
            (skipped, text[: 2**16]) for skipped, text in enumerate(file) if _has_content(text)
        )
        lines = list(islice(found, _TITLE_LINES)) or [(0, "")]

    def fit(text: str, separator: str) -> tuple[int, bool, int]:
        names = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        named = sum(bool(_matches(names, column)) for column in columns)
        return named, len(names) == len(implied_header), len(names)

    separators = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    layouts = [(max(separators, key=partial(fit, text)), skipped, text) for skipped, text in lines]
    whole = (one for one in layouts if fit(one[2], one[0])[0] == len(columns))
    separator, skipped, _ = next(whole, layouts[0])
    return separator, skipped


def _has_content(text: str) -> bool:
    is_excels_hint = text.startswith("sep=") and re.fullmatch(r"sep=.\s*", text)
    return bool(text.strip(' \t\n,;|"')) and not is_excels_hint


def _lines(path: Path, separator: str, skipped: int) -> Iterator[_Line]:
    is_plain = separator == "\t" and not _tabs_are_quoted(path, skipped)
    return _plain_lines(path, skipped) if is_plain else _quoted_lines(path, separator, skipped)


def _plain_lines(path: Path, skipped: int) -> Iterator[_Line]:
    with open_text(path) as file:
        for number, text in islice(enumerate(file, 1), skipped, None):
            if _has_content(text):
                yield number, text.rstrip("\n").split("\t")


def _quoted_lines(path: Path, separator: str, skipped: int) -> Iterator[_Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    with open_text(path) as file:
        rest = islice(file, skipped, None)
        reader = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=True)
        number = skipped + 1
        try:
            for fields in reader:
                if fields and _has_content(separator.join(fields)):
                    yield number, fields
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: the row is broken ({error})") from error


def _tabs_are_quoted(path: Path, skipped: int) -> bool:
    """In GLUE's files a quote is an ordinary character, and often unpaired. A spreadsheet's quoting
    shows in a quoted header or in doubled quotes, with no quote outside a well-quoted field; or in
    rows that are whole only if quotes may hold tabs and line ends."""
    widths, all_paired, shows = set[int](), True, False
    for _, fields in _plain_lines(path, skipped):
        quoted = [field for field in fields if '"' in field]
        all_paired = all_paired and all(map(_QUOTED.fullmatch, quoted))
        shows = shows or any(not widths or '""' in field for field in quoted)
        widths.add(len(fields))
    if all_paired or len(widths) == 1:
        return all_paired and shows
    try:
        return len({len(fields) for _, fields in _quoted_lines(path, "\t", skipped)}) == 1
    except InputError:
        return False


def _json_rows(path: Path, columns: Sequence[Column], with_lists: bool) -> Iterator[Row]:
    for where, record in json_objects(path):
        items, places = list(record.items()), _places(list(record), columns, where)
        yield _as_row(where, [items[place] for place in places], with_lists)


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _parquet_rows(path: Path, columns: Sequence[Column], with_lists: bool) -> Iterator[Row]:
    with _parquet_file(path) as file:
        header = file.schema_arrow.names
        names = [header[place] for place in _places(header, columns, str(path))]
        batches = file.iter_batches(4096, columns=names)
        for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
            if any(value is not None for value in record.values()):
                yield _as_row(f"{path}, row {number}", [(n, record[n]) for n in names], with_lists)


def _as_json(items: list[object]) -> str:
    return json.dumps(items, ensure_ascii=False, default=str)


def _as_row(where: str, items: list[tuple[str, object]], with_lists: bool) -> Row:
    if with_lists:
        items = [(name, _as_json(x) if isinstance(x, list) else x) for name, x in items]
    for name, value in items:
        if value is None or value != value:
            raise InputError(f"{where}: {name} has no value")
        if isinstance(value, list | dict | bytes):
            raise InputError(f"{where}: {name} is a {type(value).__name__}, not text or a number")
        if re.search("[\ud800-\udfff]", str(value)):
            raise InputError(f"{where}: {name} holds half of a Unicode surrogate pair")
    return Row(where, [str(value).strip() for _, value in items])
