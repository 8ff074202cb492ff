"""Reads the lines of a text file."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

from ...errors import InputError
from ..data_file import data_file


def open_text(path: Path, newline: str | None = None) -> AbstractContextManager[TextIO]:
    return data_file(path).open(newline)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        yield from enumerate(file, 1)


def holds_lines(path: Path) -> bool:
    """Whether it is a .txt file, or one that is named by its language as train.en, and no table."""
    is_text = re.fullmatch(r"\.(txt|(?!gz|xz|db)[a-z]{2})", path.suffix.lower()) is not None
    return is_text and data_file(path).format == "lines"


def lines_of(file: TextIO, name: Path | str) -> Iterator[str]:
    """The lines, without their ends, of a file that was opened to end them only at line feeds."""
    for number, line in enumerate(file):
        if number == 0 and "\r" in line.strip() and not line.endswith("\n"):
            raise InputError(f"{name} ends its lines with CR alone; save it with LF or CRLF")
        yield line.rstrip("\r\n")


def read_lines(path: Path) -> Iterator[str]:
    """The stripped lines. Only a line feed ends one, lest one side of a parallel corpus shift."""
    with open_text(path, newline="\n") as file:
        yield from map(str.strip, lines_of(file, path))
