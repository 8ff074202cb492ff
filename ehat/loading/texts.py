"""Texts that a caller holds in memory, as the file that they would have been saved to."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError
from ..models.loading import find_weights
from ..storage.files import PathLike, write_records
from ..types import RecordLike
from .detection import evident_task, reads_images

Texts = PathLike | Iterable[object]
"""A file; a DataFrame or a `Dataset`; or a list of texts, of pairs of texts, or of records."""


@contextmanager
def in_a_file(texts: Texts | None, model: str | None) -> Iterator[Path | None]:
    if texts is None or isinstance(texts, str | os.PathLike):
        yield None if texts is None else Path(texts)
        return
    with TemporaryDirectory() as scratch:
        file, to_json = Path(scratch, "data.jsonl"), getattr(texts, "to_json", None)
        if to_json and (hasattr(texts, "columns") or hasattr(texts, "features")):
            to_json(file, orient="records", lines=True, force_ascii=False)
        elif isinstance(texts, Mapping) or not isinstance(texts, Iterable):
            raise InputError(f"a {type(texts).__name__} is no file, table or list of texts")
        else:
            if reads_images(model):
                raise InputError("give images as a folder, or as a metadata.csv that lists them")
            records = [_record(number, item) for number, item in enumerate(texts)]
            if _reads_running_text(model) and all(row.keys() == {"text"} for row in records):
                file = file.with_suffix(".txt")
                file.write_text("\n".join(row["text"] for row in records), encoding="utf-8")
            else:
                write_records(file, records)
        yield file


def _record(number: int, item: object) -> RecordLike:
    if isinstance(item, Mapping):
        return item
    parts = [*item] if isinstance(item, list | tuple) else [item]
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        raise InputError(f"item {number} of the data is no text, pair or record: {item!r}")
    return dict(zip(("text", "text_pair"), parts, strict=False))


def _reads_running_text(model: str | None) -> bool:
    with suppress(InputError):  # which the caller will meet again, and report
        return model is not None and evident_task(find_weights(model)) in ("clm", "mlm")
    return False
