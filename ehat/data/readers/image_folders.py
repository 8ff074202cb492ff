"""Images as people keep them, and as `datasets` reads them: in a folder, in a folder for each
class, or listed in a `metadata.csv`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError, notify
from ...models.image_format import check_installed, file_key, opened
from ...storage.files import write_records
from ..data_file import data_file
from .table import has_columns, read_table

FILE_COLUMN, KEY_COLUMN = "file_name", "file_key"
_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw")  # without a plug-in
_NO_PICTURES = (".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg", ".bufr", ".grib")


class ImageRow(NamedTuple):
    file: str
    label: str | None


def read_images(path: Path, label_column: str, splits: Sequence[str] = ()) -> list[ImageRow]:
    """The images of a folder or a table, or one file. Of a folder that is divided as into train and
    test, it reads the first of the `splits` that there is, or without any all of them."""
    check_installed()
    if path.is_dir():
        parts = _parts(path, splits)
        rows = [row for part in parts for row in _in_folder(part, label_column)]
    elif not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    elif data_file(path).is_table:
        rows = [*_in_table(path, label_column)]
    else:
        rows = [ImageRow(str(path), None)]
    if not rows:
        raise InputError(f"{path} holds no images")
    return rows


def check_images(rows: Sequence[ImageRow]) -> None:
    """Reads each file's header, so that most faults show before any work is done."""
    for row in rows:
        with opened(row.file):
            pass


def write_listing(rows: Sequence[ImageRow], label_column: str, file: Path) -> Path:
    """Writes the rows as a table, which can be split. Copies of an image have the same key."""
    check_images(rows)
    records = (
        {FILE_COLUMN: os.path.abspath(name), KEY_COLUMN: file_key(name)}  # noqa: PTH100
        | ({} if label is None else {label_column: label})
        for name, label in rows
    )
    write_records(file, records)
    return file


def split_folders(folder: Path) -> dict[str, Path]:
    """Its subfolders that are named as splits, unless it has images or classes of its own."""
    entries = [x for x in sorted(folder.iterdir()) if not _is_hidden(x.name)]
    found = {
        split: entry
        for entry in entries
        for split, names in _SPLITS.items()
        if entry.is_dir() and re.fullmatch(rf"(?i)({names})[\d_]*", entry.name)
    }
    others = [entry for entry in entries if entry not in found.values()]
    # A train may be one class among others, such as a bus and a car.
    is_a_class = len(found) == 1 and any(entry.is_dir() for entry in others)
    return {} if is_a_class or any(entry.name in _TABLES for entry in others) else found


def _parts(folder: Path, splits: Sequence[str]) -> list[Path]:
    if not (found := split_folders(folder)):
        return [folder]
    if not splits:
        return [*found.values()]
    if not (part := next(filter(None, map(found.get, splits)), None)):
        raise InputError(f"{folder} has the splits {', '.join(found)}, but no {splits[0]}")
    return [part]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def _in_folder(folder: Path, label_column: str) -> list[ImageRow]:
    from PIL import Image

    suffixes = {*Image.registered_extensions()} - {*_NO_PICTURES}
    files, tables, unreadable = list[Path](), list[Path](), list[Path]()
    for parent, inner, names in os.walk(folder, followlinks=True):
        inner[:] = sorted(name for name in inner if not _is_hidden(name))
        paths = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        tables += [path for path in paths if path.name in _TABLES][:1]
        files += (path for path in paths if path.suffix.lower() in suffixes)
        unreadable += (path for path in paths if path.suffix.lower() in {*_UNREADABLE} - suffixes)
    if tables:
        return [row for table in tables for row in _in_table(table, label_column)]
    if unreadable:
        notify(
            f"left out {len(unreadable)} images that Pillow cannot read, such as {unreadable[0]}"
        )
    classes, depths = {file.parent.name for file in files}, {len(file.parts) for file in files}
    has_classes = len(classes) > 1 and len(depths) == 1
    return [ImageRow(str(file), file.parent.name if has_classes else None) for file in files]


def _in_table(path: Path, label_column: str) -> Iterator[ImageRow]:
    has_labels = has_columns(path, [[FILE_COLUMN], [label_column]])
    columns = [[FILE_COLUMN], [label_column]] if has_labels else [[FILE_COLUMN]]
    for where, (name, *label) in read_table(path, columns):
        if not (file := path.parent / name.replace("\\", "/")).is_file():
            raise InputError(f"{where}: there is no file {file}")
        yield ImageRow(str(file), label[0] if label else None)
