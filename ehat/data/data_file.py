"""A user's file of data. Its format and its encoding are found once, for all that read it."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import dropwhile, islice
from pathlib import Path
from typing import Literal, TextIO

from ..errors import InputError, notify

Format = Literal["parquet", "workbook", "json lines", "json list", "squad", "delimited", "lines"]

_BY_SUFFIX: dict[str, Format] = {
    ".parquet": "parquet",
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json lines"),
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
}
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp932", *(f"cp{n}" for n in range(1250, 1259)))
_SAMPLE_BYTES, _SAMPLE_LINES, _LONGEST_LINE = 200_000, 200, 2**16
_SHORT_NAME = re.compile(r" *(?![\d.,]+$)(\S+ ){0,4}\S*[^\s.!?] *")
_USUAL_NAME = re.compile(r"(?i) *(\w+ )?(id|text|sentence|review|label|class|score)( \w+)? *")
_WORD = re.compile(r"[A-Za-z]\w*", re.ASCII)


class DataFile:
    """A file from `data_file`. A pipe can be read only once, so nothing looks ahead in it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def format(self) -> Format:
        suffix = self.path.suffix.lower()
        if suffix in _OTHER_WORKBOOKS:
            raise InputError(f"{self.path} is a kind of workbook that eHAT lacks; save it as .xlsx")
        if suffix == ".json":
            return self._json_format()
        if suffix == ".txt" and self.path.is_file() and self._has_a_header():
            return "delimited"
        return _BY_SUFFIX.get(suffix, "lines")

    @property
    def is_table(self) -> bool:
        return self.format not in ("squad", "lines")

    @property
    def has_records(self) -> bool:
        """Whether a cell may hold a list or an object, and not only text."""
        return self.format in ("parquet", "json lines", "json list")

    @property
    def unit(self) -> str:
        """What messages count in it."""
        return {"parquet": "row", "workbook": "row", "json list": "record"}.get(self.format, "line")

    @cached_property
    def encoding(self) -> str:
        """UTF-8, UTF-16 or Windows-1252. Windows' other code pages could only be guessed at."""
        import chardet  # here, so that training on tensors does without it

        if not self.path.is_file():
            return "utf-8-sig"
        with self.path.open("rb") as file:
            blocks = iter(lambda: file.read(_SAMPLE_BYTES), b"")
            sample = next((block for block in blocks if not block.isascii()), b"")
            sample += file.read(_SAMPLE_BYTES)  # lest its only such character be cut in two
        guess = chardet.detect(sample, max_bytes=2 * _SAMPLE_BYTES, include_encodings=_ENCODINGS)
        name = (guess["encoding"] or "utf-8").lower()
        if name.startswith("utf"):
            return "utf-16" if name.startswith("utf-16") else "utf-8-sig"
        is_western = sample.decode(name, "replace") == sample.decode("cp1252", "replace")
        if not is_western or not sample.decode("utf-8", "ignore").isascii():
            raise InputError(
                f"{self.path} is not UTF-8 text, and its encoding is in doubt; save it as UTF-8"
            )
        notify(f"{self.path} is read as Windows-1252")
        return "cp1252"

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding, newline=newline) as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text ({error}); save it as UTF-8") from None

    def _json_format(self) -> Format:
        with self.open() as file:
            first = next((line for line in file if line.strip()), "").lstrip()
        if first.startswith("["):
            return "json list"
        try:
            content = json.loads(first)
        except (ValueError, RecursionError):
            return "squad"
        is_squad = isinstance(content, dict) and isinstance(content.get("data"), list)
        return "squad" if is_squad else "json lines"

    def _has_a_header(self) -> bool:
        """Whether it is a table, as Excel's "Text (Tab delimited)" and "Unicode Text" are. Prose
        has commas too, so between those a name is one word."""
        with self.open() as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE), "")
            sample = [*islice(filter(str.strip, lines), _SAMPLE_LINES)]
        return any(
            _is_table([next(csv.reader([line], delimiter=separator)) for line in sample], name)
            for separator, name in (("\t", _SHORT_NAME), (",", _WORD), (";", _WORD))
        )


def _is_table(rows: list[list[str]], name: re.Pattern[str]) -> bool:
    """Whether, below any title, most rows are as wide as a header of such names."""
    widths = Counter(map(len, rows[len(rows) // 2 :]))
    if (width := max(widths, key=widths.__getitem__, default=0)) < 2:
        return False
    rows = [*dropwhile(lambda row: len(row) != width or sum(map(bool, row)) < 2, rows)]
    if len(rows) < 2 or sum(len(row) == width for row in rows) < 0.8 * len(rows):
        return False
    names = [*filter(None, rows[0])]
    # Short texts look like names of several words.
    is_a_header = all(" " not in x.strip() for x in names) or any(map(_USUAL_NAME.fullmatch, names))
    return is_a_header and len({*names}) == len(names) and all(map(name.fullmatch, names))


def check_is_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder, but this model needs a file of texts")
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file")


def data_file(path: Path) -> DataFile:
    """The same object for as long as the file stays unchanged."""
    with suppress(OSError):  # which opening it will report
        if path.is_file():
            stat = path.stat()
            return _cached(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return DataFile(path)


@lru_cache(maxsize=64)
def _cached(path: Path, version: object) -> DataFile:
    return DataFile(path)
