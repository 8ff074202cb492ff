"""Holds rows of a file out of training. In the parts, each row keeps its number."""

import hashlib
import json
import math
import random
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..errors import InputError
from ..storage.files import replacing
from .columns import column_of
from .data_file import data_file
from .readers import squad_files
from .readers.chat_records import read_conversations
from .readers.records import read_json
from .readers.table import has_columns, read_table, whole_rows
from .readers.tag_files import read_sentences
from .readers.text_files import holds_lines, numbered_lines

# Each part that is held out has this share of the rows, up to the most. Of long rows it has fewer.
_SHARE, _MOST_ROWS, _MOST_LONG_ROWS, _MOST_BYTES = 0.1, 1000, 200, 250_000
_PASSAGE, _MOST_PASSAGES = 2000, 50  # running text is held out in pieces of so many characters
_SWAMPING, _SHORT_LINE = 0.1, 20  # a share of a part, and characters
_PARTS, _NOWHERE, _LAST_KEY = ("training", "validation", "testing"), -1, np.iinfo(np.int64).max
_BETWEEN_CLASSES = re.compile(r"""[\s"'\[\]]*(?:^|$|[,;|])[\s"'\[\]]*""")
_NO_LETTERS = re.compile(r"[\W_]+")
_Lines = Iterator[tuple[int, str]]  # with their numbers


class RowLayout(NamedTuple):
    """How a task's file divides into the units that a split keeps whole."""

    text_column: str | None = None  # of a table
    label_columns: Sequence[str] = ()  # the names that the column of its classes may have
    unit: Literal["rows", "sentences", "conversations", "passages"] = "rows"
    chat_columns: Sequence[str] = ()


class Split(NamedTuple):
    """A file's parts for training, validation and maybe testing."""

    source: Path
    files: dict[str, Path]
    counts: dict[str, int]
    unit: str

    def __str__(self) -> str:
        parts = ", ".join(f"{count:,} for {name}" for name, count in self.counts.items())
        return f"Split the {self.unit} of {self.source.name}: {parts}."

    @contextmanager
    def blaming_the_source(self) -> Iterator[None]:
        """Makes errors name the source and not its part, since that is the file to correct."""
        try:
            yield
        except InputError as error:
            message, unit = str(error), data_file(self.source).unit
            for file in self.files.values():
                for spelt in file.absolute(), file:
                    message = message.replace(f"{spelt}, line", f"{spelt}, {unit}")
                    message = message.replace(str(spelt), str(self.source))
            error.args = (message,)
            raise


def split_file(
    path: Path,
    layout: RowLayout,
    *,
    held_out: Sequence[str],
    seed: int,
    home: Path,
    most_bytes: float = math.inf,
) -> Split:
    """Splits a file into a part for training and those that are `held_out`. Rows with the same
    text stay together, whatever their case, accents, spaces and punctuation, and training keeps a
    row of each class. Of a file over `most_bytes`, the parts hold a sample. They lie in a folder of
    `home` that is named by their content."""
    column, is_running, kind = layout.text_column, layout.unit == "passages", data_file(path).format
    unit = "passages" if is_running else "paragraphs" if kind == "squad" else "rows"
    # A part of a delimited file might not show its separator, or that its cells are quoted.
    becomes_records = kind in ("workbook", "json list") or (kind == "delimited" and column)
    size, needed = path.stat().st_size + 1, _row_of_each_class(path, layout)
    units = _passages(path) if is_running else _rows(path, layout)
    starts, keys = _keyed(units, seed, share=most_bytes / size, needed=needed)
    keys[np.isin(keys, keys[np.isin(starts, [*needed])])] = _LAST_KEY
    most_rows = min(max(_MOST_BYTES * len(keys) // size, _MOST_LONG_ROWS), _MOST_ROWS)
    most = _MOST_PASSAGES if is_running else most_rows
    parts, is_sampled = np.full_like(keys, _NOWHERE), keys != _NOWHERE
    parts[is_sampled] = _dealt(keys[is_sampled], len(held_out), most)
    counts = np.bincount(parts[parts != _NOWHERE], minlength=1 + len(held_out)).tolist()
    if not all(counts):
        raise InputError(f"{path} has {len({*keys})} different {unit}, too few to hold some out")
    by_start = dict(zip(starts.tolist(), parts.tolist(), strict=True))
    repeats = _repeats_of_held_out_lines(path, by_start) if is_running else []
    with path.open("rb") as source:
        digest = hashlib.file_digest(source, "sha256")
    digest.update(parts.tobytes() + np.array(repeats).tobytes())
    folder, names = home / f"split-{digest.hexdigest()[:8]}", ["training", *held_out]
    file_name = f"{path.stem}.jsonl" if becomes_records else path.name
    files = {name: folder / name / file_name for name in names}
    if not all(file.exists() for file in files.values()):
        for file in files.values():
            file.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            drafts = [stack.enter_context(replacing(file)) for file in files.values()]
            if kind == "squad":
                _write_squad(path, by_start, drafts)
            elif kind == "parquet":
                _write_parquet(path, by_start, drafts)
            elif becomes_records:
                _write_lines(_as_json_lines(path, str(column), by_start), by_start, drafts)
            else:
                _write_lines(numbered_lines(path), by_start, drafts, left_out={*repeats})
    return Split(path, files, dict(zip(names, counts, strict=True)), unit)


def stored_split(path: Path, folder: Path) -> Split | None:
    """The parts in a folder that `split_file` has written, if they are all there."""
    name = next((file.name for file in (folder / _PARTS[0]).glob("[!.]*")), path.name)
    files = {part: file for part in _PARTS if (file := folder / part / name).is_file()}
    return Split(path, files, counts={}, unit="") if {*_PARTS[:2]} <= files.keys() else None


def earlier_split(path: Path, layout: RowLayout, folder: Path) -> Split | None:
    """The split in that folder, if it holds the texts of this file and no others."""

    def texts(file: Path) -> set[str]:
        rows = numbered_lines(file) if layout.unit == "passages" else _rows(file, layout)
        return {_essence(key) for _, key in rows} - {""}

    if split := stored_split(path, folder):
        with suppress(InputError):  # a file of another kind
            if texts(path) == set[str]().union(*map(texts, split.files.values())):
                return split
    return None


def is_held_out(file: str) -> bool:
    return bool(re.search(r"/split-[0-9a-f]{8}/validation/[^/]+$", file))


def _row_of_each_class(path: Path, layout: RowLayout) -> set[int]:
    """The first lines of rows that show every class. A row may list several, or tags."""
    names, classes = layout.label_columns, {}
    if names and layout.unit == "sentences":
        classes = {_number(row.places[0]): row.tags for row in read_sentences(path, [], names)}
    elif names and (label := column_of(path, names)) and has_columns(path, [[label]]):
        rows = read_table(path, [[label]], with_lists=True)
        classes = {_number(where): _BETWEEN_CLASSES.split(cell) for where, (cell,) in rows}
    starts = {*{name: start for start, row in classes.items() for name in row}.values()}
    return starts if len(starts) <= len(classes) / 2 else set()  # or else they are values


def _hash(seed: int, key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, key)).encode(), digest_size=7).digest())


def _essence(text: object) -> str:
    """What is left where a tokenizer ignores all that it may."""
    plain = unicodedata.normalize("NFKD", str(text)).casefold()
    return _NO_LETTERS.sub("", plain) or plain.strip()


def _keyed(
    units: Iterator[tuple[int, object]], seed: int, share: float, needed: set[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The units' starts, and for each a random key that is the same for the same text. Only a
    sample of that `share` gets one, and those that are `needed`."""
    by_essence, starts, keys, rng = dict[int, int](), [], [], random.Random(seed)
    for start, text in units:
        starts.append(start)
        if rng.random() >= share and start not in needed:
            keys.append(_NOWHERE)
            continue
        if (essence := hash(_essence(text))) not in by_essence:
            by_essence[essence] = _hash(seed, text)
        keys.append(by_essence[essence])
    return np.array(starts, np.int64), np.array(keys, np.int64)


def _dealt(keys: np.ndarray, held_out: int, most: int) -> np.ndarray:
    """Each unit's part, which is 0 for training. That also gets each text which repeats so often
    that it would swamp another part."""
    values, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    parts = np.zeros_like(sizes)
    if not len(keys):
        return parts
    is_usual = sizes <= max(_SWAMPING * min(_SHARE * len(keys), most), 3 * np.median(sizes))
    dealable, start = np.flatnonzero(is_usual & (values != _LAST_KEY)), 0
    wanted = min(max(round(_SHARE * sizes[is_usual].sum()), 1), most)
    for part in range(1, held_out + 1):
        end = start + 1 + int(np.searchsorted(sizes[dealable[start:]].cumsum(), wanted))
        parts[dealable[start:end]], start = part, end
    return parts[groups]


def _repeats_of_held_out_lines(path: Path, parts: dict[int, int]) -> list[int]:
    """The lines of running text that a later part has too. Short ones repeat in any text."""

    def long_lines() -> Iterator[tuple[int, int, str]]:
        part = 0
        for number, line in numbered_lines(path):
            if (part := parts.get(number, part)) != _NOWHERE and len(line) > _SHORT_LINE:
                yield number, part, line

    homes = dict[str, int]()
    for _, part, line in long_lines():
        if part:
            essence = _essence(line)
            homes[essence] = max(homes.get(essence, 0), part)
    return [number for number, part, line in long_lines() if homes.get(_essence(line), 0) > part]


def _passages(path: Path) -> Iterator[tuple[int, object]]:
    size = length = min(_PASSAGE, path.stat().st_size // 20)
    for number, line in numbered_lines(path):
        if length >= size and line.strip():
            yield number, number
            length = 0
        length += len(line)


def _rows(path: Path, layout: RowLayout) -> Iterator[tuple[int, object]]:
    """The number of each row's first line, and what makes it the same as another."""
    if data_file(path).format == "squad":
        questions = squad_files.read_questions(path, with_answers=False)
        yield from {_hash(0, question.context): question.context for question in questions}.items()
    elif layout.unit == "sentences":
        yield from ((_number(row.places[0]), row.words) for row in read_sentences(path, [], None))
    elif layout.text_column is not None:
        rows = read_table(path, [[layout.text_column]], with_lists=True)
        yield from ((_number(where), values) for where, values in rows)
    elif layout.unit == "conversations":
        chats = read_conversations(path, layout.chat_columns)
        yield from ((_number(where), chat.messages) for where, chat in chats)
    elif holds_lines(path):
        yield from (
            (number, text) for number, line in numbered_lines(path) if (text := line.strip())
        )
    else:
        raise InputError(
            f"cannot split {path}; name it as a .txt, .csv, .tsv, .jsonl, .parquet or .xlsx file"
        )


def _number(where: str) -> int:
    return int(where.rpartition(" ")[2])


def _as_json_lines(path: Path, column: str, parts: dict[int, int]) -> _Lines:
    for where, row in whole_rows(path, [column]):
        if (number := _number(where)) in parts:
            yield number, json.dumps(row) + "\n"


def _write_lines(
    lines: _Lines, parts: dict[int, int], drafts: Sequence[Path], left_out: Container[int] = ()
) -> None:
    """Writes each part with the others' lines blank. All have the lines before the first row."""
    with ExitStack() as stack:
        outs = [stack.enter_context(draft.open("w", encoding="utf-8")) for draft in drafts]
        part, written = None, [0] * len(outs)  # the lines of each so far
        for number, line in lines:
            if (part := parts.get(number, part)) == _NOWHERE or number in left_out:
                continue
            for place in range(len(outs)) if part is None else [part]:
                outs[place].write("\n" * (number - 1 - written[place]) + line)
                written[place] = number


def _write_parquet(path: Path, parts: dict[int, int], drafts: Sequence[Path]) -> None:
    """Writes each part with the others' rows empty."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path)
    table = table.cast(pyarrow.schema(field.with_nullable(True) for field in table.schema))
    for place, draft in enumerate(drafts):
        rows = [row if parts.get(row + 1) == place else None for row in range(len(table))]
        pyarrow.parquet.write_table(table.take(rows), draft)


def _write_squad(path: Path, parts: dict[int, int], drafts: Sequence[Path]) -> None:
    articles = read_json(path)["data"]
    for part, draft in enumerate(drafts):
        kept = []
        for article in articles:
            inside = [p for p in article["paragraphs"] if parts.get(_hash(0, p["context"])) == part]
            kept.append(article | {"paragraphs": inside})
        draft.write_text(json.dumps({"data": kept}), encoding="utf-8")
