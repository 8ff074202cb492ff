"""Opens UTF-8 files, and says what is wrong with them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..errors import InputError
from ..types import Record


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def lines_of(file: TextIO, name: Path | str) -> Iterator[str]:
    """For a file in which only a line feed ends a line."""
    for number, line in enumerate(file):
        if number == 0 and "\r" in line.strip() and not line.endswith("\n"):
            raise InputError(f"{name} ends its lines with CR alone; save it with LF or CRLF")
        yield line.rstrip("\r\n")


def read_lines(path: Path) -> Iterator[str]:
    """Only a line feed ends a line. Any other break would shift one side of a parallel corpus."""
    with open_text(path, newline="\n") as file:
        yield from map(str.strip, lines_of(file, path))


def json_objects(path: Path) -> Iterator[tuple[str, Record]]:
    """Of each line that is not blank: where it is, and its object."""
    with open_text(path) as file:
        for number, text in enumerate(file, 1):
            if not text.strip():
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{where} is not one JSON object: {error}") from None
            if not isinstance(record, dict):
                raise InputError(f"{where} is a {type(record).__name__}, not one JSON object")
            yield where, record
