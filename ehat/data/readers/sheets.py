"""The cells of delimited files and of workbooks, from their header on."""

import csv
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import islice
from zipfile import BadZipFile

from ...errors import InputError
from ..data_file import DataFile
from .text_files import numbered_lines

Line = tuple[int, list[str]]
Finds = Callable[[Sequence[str]], Sequence[bool]]
"""For each wanted column, whether these names have it."""

MAX_FIELD_LENGTH = 2**24
TITLE_LINES = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_sheet(file: DataFile, finds: Finds, implied_width: int = 0) -> Iterator[Line]:
    """The lines from the header on: the first with all the wanted columns, or else the first."""
    if file.format == "workbook":
        rows = _only_sheet(file, finds)
        header = next((number for number, x in rows[:TITLE_LINES] if all(finds(x))), 0)
        width = max((len(row) for _, row in rows), default=0)
        cells = {number: row for number, row in rows if number >= header}
        # In a single column, an empty row is an empty text.
        numbers = range(min(cells), max(cells) + 1) if width == 1 else cells
        return ((n, (cells.get(n, []) + [""] * width)[:width]) for n in numbers)
    separator, skipped = _layout(file, finds, implied_width)
    if separator == "\t" and not _tabs_are_quoted(file, skipped):
        return _plain_lines(file, skipped)
    return _quoted_lines(file, separator, skipped)


def _only_sheet(file: DataFile, finds: Finds) -> list[Line]:
    """The sheet of data. Beside one of notes, it has the wanted columns, or several at all."""
    sheets = _filled_sheets(file)
    named = [x for x in sheets.values() if any(all(finds(row)) for _, row in x[:TITLE_LINES])]
    tables = [x for x in sheets.values() if sum(len({*row} - {""}) > 1 for _, row in x) > 1]
    if len(candidates := named or tables or [*sheets.values()] or [[]]) > 1:
        raise InputError(f"{file.path} has data in the sheets {[*sheets]}; hide all but one")
    return candidates[0]


@lru_cache(maxsize=1)
def _filled_sheets(file: DataFile) -> dict[str, list[Line]]:
    import openpyxl

    sheets = {}
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions
            closing(openpyxl.load_workbook(file.path, read_only=True, data_only=True)) as book,
        ):
            for sheet in (tab for tab in book.worksheets if tab.sheet_state == "visible"):
                sheet.reset_dimensions()  # which some programs state wrongly
                cells = (["" if x is None else str(x) for x in row] for row in sheet.values)
                if filled := [(n, row) for n, row in enumerate(cells, 1) if "".join(row).strip()]:
                    sheets[sheet.title] = filled
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {file.path} as an Excel workbook: {error}") from error
    return sheets


def _layout(file: DataFile, finds: Finds, implied_width: int) -> tuple[str, int]:
    """The separator, and the lines before the header. Without a header that has the wanted
    columns, it is the separator that cuts the first line into the most."""
    filled = ((n - 1, text[: 2**16]) for n, text in numbered_lines(file.path) if _has_content(text))
    lines = list(islice(filled, TITLE_LINES)) or [(0, "")]

    def names(text: str, separator: str) -> list[str]:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])

    def fit(text: str, separator: str) -> tuple[int, bool, int]:
        header = names(text, separator)
        return sum(finds(header)), len(header) == implied_width, len(header)

    separators = ",;\t|" if file.path.suffix.lower() == ".csv" else "\t,;|"
    separated = [(max(separators, key=partial(fit, text)), n, text) for n, text in lines]
    for separator, skipped, text in separated:
        if all(finds(names(text, separator))):
            return separator, skipped
    return separated[0][:2]


def _has_content(text: str) -> bool:
    is_excels_hint = text.startswith("sep=") and re.fullmatch(r"sep=.\s*", text)
    return bool(text.strip(' \t\n,;|"')) and not is_excels_hint


def _plain_lines(file: DataFile, skipped: int) -> Iterator[Line]:
    for number, text in islice(numbered_lines(file.path), skipped, None):
        if text.rstrip("\n") == '""':
            yield number, [""]
        elif _has_content(text):
            yield number, text.rstrip("\n").split("\t")


def _quoted_lines(file: DataFile, separator: str, skipped: int) -> Iterator[Line]:
    """The rows as CSV. Two quotes, a one-column data frame's empty cell, are no blank line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    with file.open() as texts:
        rest = islice(texts, skipped, None)
        reader = csv.reader(rest, delimiter=separator, strict=True, skipinitialspace=True)
        number = skipped + 1
        try:
            for fields in reader:
                if fields == [""] or _has_content(separator.join(fields)):
                    yield number, fields
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{file.path}, line {number}: the row is broken ({error})") from error


@lru_cache(maxsize=64)
def _tabs_are_quoted(file: DataFile, skipped: int) -> bool:
    """Whether quotes enclose fields. In GLUE's files a quote is an ordinary character, and often
    unpaired. A spreadsheet's quoting shows in a quoted header, in doubled quotes or in being only
    around commas, with no quote outside a well-quoted field; or in rows that are whole only if
    quotes may hold tabs and line ends."""
    widths, all_paired, shows, have_commas = set[int](), True, False, set[bool]()
    for _, fields in _plain_lines(file, skipped):
        quoted = [field for field in fields if '"' in field]
        all_paired = all_paired and all(map(_QUOTED.fullmatch, quoted))
        shows = shows or any(not widths or '""' in field for field in quoted)
        have_commas |= {"," in field for field in quoted}
        widths.add(len(fields))
    if all_paired or len(widths) == 1:
        return all_paired and (shows or have_commas == {True})
    try:
        return len({len(row) for _, row in _quoted_lines(file, "\t", skipped) if any(row)}) == 1
    except InputError:
        return False
