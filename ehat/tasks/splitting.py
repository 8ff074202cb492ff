"""Holds rows of a file out of training. The parts keep its format and its line numbers."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..files import replacing
from . import squad_files
from .columns import TABLE_SUFFIXES
from .conversations import holds_conversations
from .pair_files import is_squad
from .table import JSON_SUFFIXES, read_table
from .tag_files import read_sentences
from .text_files import open_text

# Each part that is held out has this share of the rows, up to the most. Of long rows it has fewer.
_SHARE, _MOST_ROWS, _MOST_LONG_ROWS, _MOST_BYTES = 0.1, 1000, 200, 250_000
_PASSAGE, _MOST_PASSAGES = 2000, 50  # running text is held out in pieces of so many characters


class Split(NamedTuple):
    source: Path
    files: dict[str, Path]
    counts: dict[str, int]
    unit: str

    def __str__(self) -> str:
        parts = ", ".join(f"{count:,} for {name}" for name, count in self.counts.items())
        return f"Split the {self.unit} of {self.source.name}: {parts}."

    @contextmanager
    def blaming_the_source(self) -> Iterator[None]:
        """That is the file to correct."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for file in self.files.values():
                for spelt in file.absolute(), file:
                    message = message.replace(str(spelt), str(self.source))
            error.args = (message,)
            raise


def split_file(
    path: Path,
    task: str,
    column: str | None,
    held_out: Sequence[str],
    seed: int,
    home: Path,
    label: str | None = None,
) -> Split:
    """Rows with the same text in `column` stay together. A tagger's file without one is CoNLL.

    The files lie in a folder of `home` that is named by their content. With a `label` column,
    training keeps a row of each class."""
    is_running = task == "mlm" or (task == "clm" and not holds_conversations(path))
    unit = "passages" if is_running else "paragraphs" if is_squad(path) else "rows"
    pairs = _passages(path) if is_running else _rows(path, task, column)
    units = np.array([(start, _hash(seed, key)) for start, key in pairs], np.int64).reshape(-1, 2)
    most = min(
        max(_MOST_BYTES * len(units) // (path.stat().st_size + 1), _MOST_LONG_ROWS), _MOST_ROWS
    )
    if label is not None:
        firsts = {
            name: row for row, names in enumerate(_classes(path, column, label)) for name in names
        }
        if len(rows := [*{*firsts.values()}]) <= len(units) / 2:  # or else they are values
            units[np.isin(units[:, 1], units[rows, 1]), 1] = np.iinfo(np.int64).max  # dealt last
    parts = _dealt(units[:, 1], len(held_out), _MOST_PASSAGES if is_running else most)
    counts = np.bincount(parts, minlength=1 + len(held_out)).tolist()
    if not all(counts):
        raise InputError(
            f"{path} has {len({*units[:, 1]})} different {unit}, too few to hold some out"
        )
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(parts.tobytes())
    folder, names = home / f"split-{digest.hexdigest()[:8]}", ["training", *held_out]
    files = {name: folder / name / path.name for name in names}
    if not all(file.exists() for file in files.values()):
        with ExitStack() as stack:
            for own in files.values():
                own.parent.mkdir(parents=True, exist_ok=True)
            drafts = [stack.enter_context(replacing(file)) for file in files.values()]
            write = _write_parquet if path.suffix.lower() == ".parquet" else _write_lines
            write = _write_squad if is_squad(path) else write
            write(path, dict(zip(units[:, 0].tolist(), parts.tolist(), strict=True)), drafts)
    return Split(path, files, dict(zip(names, counts, strict=True)), unit)


def is_held_out(file: str) -> bool:
    return bool(re.search(r"/split-[0-9a-f]{8}/validation/[^/]+$", file))


def _classes(path: Path, column: str | None, label: str) -> Iterator[list[str]]:
    """Of each row. A cell may list several, or a sentence's tags."""
    if column is None:
        return (own.tags for own in read_sentences(path, [], [label]))
    cells = (row.values[0] for row in read_table(path, [[label]], with_lists=True))
    return (re.split(r"""[\s"'\[\]]*(?:^|$|[,;|])[\s"'\[\]]*""", cell) for cell in cells)


def _hash(seed: int, key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, key)).encode(), digest_size=7).digest())


def _dealt(keys: np.ndarray, held_out: int, most: int) -> np.ndarray:
    """Each unit's part, which is 0 for training."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    wanted, parts, start = min(max(round(_SHARE * len(keys)), 1), most), np.zeros_like(sizes), 0
    for part in range(1, held_out + 1):
        end = start + 1 + int(np.searchsorted(sizes[start:].cumsum(), wanted))
        parts[start:end], start = part, end
    return parts[groups]


def _passages(path: Path) -> Iterator[tuple[int, object]]:
    with open_text(path) as file:
        size = length = min(_PASSAGE, path.stat().st_size // 20)
        for number, line in enumerate(file, 1):
            if length >= size and line.strip():
                yield number, number
                length = 0
            length += len(line)


def _rows(path: Path, task: str, column: str | None) -> Iterator[tuple[int, object]]:
    """The number of each one's first line, and what makes it the same as another."""
    suffix = path.suffix.lower()
    if is_squad(path):
        contexts = dict.fromkeys(one.context for one in squad_files.from_json(path, False))
        yield from ((_hash(0, context), context) for context in contexts)
    elif task == "tag" and column is None:
        yield from ((_number(own.places[0]), own.words) for own in read_sentences(path, [], None))
    elif column is not None and suffix in TABLE_SUFFIXES:
        rows = read_table(path, [[column]], with_lists=True)
        yield from ((_number(where), values) for where, values in rows)
    elif suffix in (".txt", *JSON_SUFFIXES):
        with open_text(path) as file:
            yield from ((n, text) for n, line in enumerate(file, 1) if (text := line.strip()))
    else:
        raise InputError(
            f"cannot split {path}; name it as a .txt, .csv, .tsv, .jsonl or .parquet file"
        )


def _number(where: str) -> int:
    return int(where.rpartition(" ")[2])


def _write_lines(path: Path, parts: dict[int, int], drafts: Sequence[Path]) -> None:
    """Another part's lines become blank. All parts have the lines before the first row."""
    with open_text(path) as file, ExitStack() as stack:
        outs, part = [stack.enter_context(own.open("w", encoding="utf-8")) for own in drafts], None
        for number, line in enumerate(file, 1):
            part = parts.get(number, part)
            for place, out in enumerate(outs):
                out.write(line if part in (None, place) else "\n")


def _write_parquet(path: Path, parts: dict[int, int], drafts: Sequence[Path]) -> None:
    """Another part's rows become empty."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path)
    table = table.cast(pyarrow.schema(own.with_nullable(True) for own in table.schema))
    for place, draft in enumerate(drafts):
        rows = [row if parts.get(row + 1) == place else None for row in range(len(table))]
        pyarrow.parquet.write_table(table.take(rows), draft)


def _write_squad(path: Path, parts: dict[int, int], drafts: Sequence[Path]) -> None:
    with open_text(path) as file:
        articles = json.load(file)["data"]
    for place, draft in enumerate(drafts):
        kept = [
            own
            | {
                "paragraphs": [
                    x for x in own["paragraphs"] if parts.get(_hash(0, x["context"])) == place
                ]
            }
            for own in articles
        ]
        draft.write_text(json.dumps({"data": kept}), encoding="utf-8")
