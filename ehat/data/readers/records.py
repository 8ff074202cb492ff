"""The records of JSON and Parquet files, with their values as they are stored."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...types import Record
from ..data_file import data_file
from .text_files import numbered_lines, open_text


def read_records(path: Path, columns: Sequence[str] | None = None) -> Iterator[tuple[str, Record]]:
    """Each record with its place, for messages. Of a Parquet file, only any `columns` are read."""
    file = data_file(path)
    if file.format == "parquet":
        numbered = _parquet_rows(path, columns)
    else:
        numbered = enumerate(read_json(path), 1) if file.format == "json list" else _lines(path)
    for number, record in numbered:
        where = f"{path}, {file.unit} {number}"
        if not isinstance(record, dict):
            raise InputError(f"{where} is a {type(record).__name__}, not one JSON object")
        yield where, record


def first_record(path: Path) -> Record:
    """The first record that holds anything. It is empty for a file of another format."""
    records = read_records(path) if data_file(path).has_records else ()
    return next((record for _, record in records if not is_blank(record)), {})


def is_blank(record: Record) -> bool:
    return all(value is None for value in record.values())


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


@contextmanager
def parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _parquet_rows(path: Path, columns: Sequence[str] | None) -> Iterator[tuple[int, object]]:
    with parquet_file(path) as file:
        batches = file.iter_batches(1024, columns=columns)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _lines(path: Path) -> Iterator[tuple[int, object]]:
    for number, text in numbered_lines(path):
        if not text.strip():
            continue
        try:
            yield number, json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not one JSON object: {error}") from None
