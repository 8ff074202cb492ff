"""The files in which `ehat tune` leaves what it has measured, by card and versions."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

SHIPPED = Path(__file__).parent / "tuned"
THRESHOLDS = ("product", "attention")
Candidate = tuple[int | None, ...]  # a matmul's `Tile`, or one of attention's blocks
Candidates = Mapping[str, Sequence[Candidate]]  # by row


class Table(NamedTuple):
    """What `ehat tune` has found for one card, under one set of versions."""

    card: str
    versions: dict[str, str]
    tiles: dict[str, Candidate]
    thresholds: dict[str, int]  # in multiply-adds, from which `auto` takes the library


def empty_table(device: torch.device) -> Table:
    """With the device's card, and the versions that are running."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    return Table(card, versions | {"kernels": _kernels_version()}, tiles={}, thresholds={})


@cache
def _kernels_version() -> str:
    """A digest of their source, since a check holds only for the code that passed it."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return _digest("".join(file.read_text(encoding="utf-8") for file in files))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def users_path(table: Table) -> Path:
    """Other versions get another file, so that several environments can share a cache."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("EHAT_CACHE_DIR") or Path(cache_home, "ehat"), "tuned")
    card = re.sub(r"\W+", "-", table.card).lower()
    return folder / f"{card}-{_digest(json.dumps(table.versions, sort_keys=True))}.json"


def write(table: Table, path: Path) -> None:
    """A reader finds the old table or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(json.dumps(table._asdict(), indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, candidates: Candidates) -> Table:
    """Raises `ValueError` unless all of the file is sound."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.keys() != set(Table._fields):
        raise ValueError(f"it must have just the keys {', '.join(Table._fields)}")
    table = Table(**content)
    if not isinstance(table.card, str) or not all(isinstance(part, dict) for part in table[1:]):
        raise ValueError("its card must be a name, and its other parts objects")
    for name, work in table.thresholds.items():
        if name not in THRESHOLDS or type(work) is not int or work < 1:
            raise ValueError(f"{name!r:.60}: {work!r:.60} is no threshold")
    tiles = {}
    for name, tile in table.tiles.items():
        # Compared as text, since Python holds true and 1.0 equal to 1.
        known = {json.dumps(candidate): candidate for candidate in candidates.get(name, ())}
        if (text := json.dumps(tile)) not in known:
            raise ValueError(f"{text:.60} is no candidate for the row {name!r:.60}")
        tiles[name] = known[text]
    return table._replace(tiles=tiles)


def read_for(expected: Table, path: Path, candidates: Candidates) -> Table:
    """As `read`, and the table must be for the expected card and versions."""
    table = read(path, candidates)
    if table.card != expected.card:
        raise ValueError(f"it is for the card {table.card!r:.60}, not {expected.card!r}")
    if table.versions != expected.versions:
        raise ValueError(f"it is for the versions {table.versions!r:.120}, not {expected.versions}")
    return table


def load(expected: Table, candidates: Candidates, portable_rows: Candidates) -> Table:
    """The tables that eHAT ships for the card, and over them the user's.

    A shipped table outlives the versions that made it, but then gives only the `portable_rows`.
    """
    tiles: dict[str, Candidate] = {}
    thresholds: dict[str, int] = {}
    for path in sorted(SHIPPED.glob("*.json")):
        try:
            table = read(path, candidates)
        except (OSError, ValueError) as error:
            _warn(path, error)
            continue
        if table.card == expected.card:
            usable = candidates if table.versions == expected.versions else portable_rows
            tiles |= {name: tile for name, tile in table.tiles.items() if name in usable}
            thresholds |= table.thresholds
    path = users_path(expected)
    try:
        table = read_for(expected, path, candidates)
    except (FileNotFoundError, NotADirectoryError):
        table = expected
    except (OSError, ValueError) as error:
        _warn(path, error)
        table = expected
    return expected._replace(tiles=tiles | table.tiles, thresholds=thresholds | table.thresholds)


def _warn(path: Path, error: Exception) -> None:
    _warn_once(f"eHAT ignores the tuned table {path}: {error}. `ehat tune` makes a new one")


@cache
def _warn_once(message: str) -> None:
    """Each of a machine's cards reads the same file."""
    warnings.warn(message, stacklevel=2)
