"""Reads GLUE's TSV files, in which a quote is an ordinary character, and often unpaired."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError

Row = tuple[int, list[str]]  # a line number and fields
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_columns(path: Path, names: Sequence[str]) -> Iterator[Row]:
    """Yields each row's line number and its values in the named columns."""
    rows = iter(_without_added_quotes(list(_rows(path))))
    line, header = next(rows, (1, []))
    known = [_spelling(name) for name in header]
    for name in names:
        count = known.count(_spelling(name))
        if count != 1:
            raise InputError(
                f"{path}, line {line}: the header must have one tab-separated column {name!r}, but "
                f"has {count}; its columns are {[name[:60] for name in header[:20]]}"
            )
    places = [known.index(_spelling(name)) for name in names]
    for line, fields in rows:
        if len(fields) != len(header):
            raise InputError(
                f"{path}, line {line}: the row has {len(fields)} fields, the header {len(header)}"
            )
        yield line, [fields[place].strip() for place in places]


def _rows(path: Path) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    yield number, text.rstrip("\n").split("\t")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def _without_added_quotes(rows: list[Row]) -> list[Row]:
    """Undoes a spreadsheet's quoting. It shows in a quoted header or in doubled quotes, in a file
    where no quote stands outside a well-quoted field."""
    quoted = [field for _, fields in rows for field in fields if '"' in field]
    if not quoted or not all(map(_QUOTED.fullmatch, quoted)):
        return rows
    if '"' not in "".join(rows[0][1]) and not any('""' in field for field in quoted):
        return rows
    return [
        (line, [f[1:-1].replace('""', '"') if '"' in f else f for f in fields])
        for line, fields in rows
    ]


def _spelling(name: str) -> str:
    return " ".join(name.casefold().split())
