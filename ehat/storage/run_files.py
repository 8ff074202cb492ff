"""Which files of a run's folder are the run's. eHAT moves and removes no others."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..types import Record, RecordLike
from .files import PathLike, read_ehat_json, read_settings
from .model_files import SETTINGS_FILE, SPACE_FILE, WEIGHTS_FILE, files_of_checkpoint

COMMITTED, PREVIOUS = ".saved", "replaced-run"
RESULTS_FILE, LOG_FILE = "results.json", "metrics.jsonl"
# The settings come last, since they show the others to be the run's.
_BESIDE_CHECKPOINTS = (
    *(RESULTS_FILE, LOG_FILE, "random-subnets.json", "random-subnets.png"),
    *("ehat/events.out.tfevents.*", SPACE_FILE, SETTINGS_FILE),
)
_COMPARED = re.compile(r"[0-9a-f]{8}/(standalone|finetuned-\d+)")


def stored_settings(folder: Path) -> Record:
    """What `run.json` holds, or nothing for a model that eHAT did not train."""
    return read_settings(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}


def best_folder(metric: str) -> str:
    return f"best-{metric.replace('/', '-')}"


def kept_checkpoints(run: Path) -> list[Path]:
    """The folders in checkpoints/ that hold weights, the oldest first."""
    return [path for path in _numbered(run) if (path / WEIGHTS_FILE).exists()]


def files_of_run(run: Path, settings: RecordLike | None = None) -> list[Path]:
    """The files of the run that is there, or those that a run with these `settings` would claim."""
    if settings is None:
        stored = (read_ehat_json(run / name / SETTINGS_FILE) for name in (".", "last", "best"))
        if not (settings := next((record for record in stored if "best_metrics" in record), None)):
            return []
    names = "last", "best", "average", *map(best_folder, settings["best_metrics"][1:])
    checkpoints = *(run / name for name in names), *_numbered(run)
    files = [file for folder in checkpoints for file in files_of_checkpoint(folder)]
    files += [file for inner in _compared_runs(run) for file in files_of_run(inner)]
    if (table := run / "comparison.csv").is_file():
        with table.open("rb") as opened:
            if opened.readline(99).startswith(b"name,subnet,parameters,"):
                files.append(table)
    return files + [file for pattern in _BESIDE_CHECKPOINTS for file in run.glob(pattern)]


def holds_training(run: Path) -> list[str]:
    """The run's parts that hold trained weights or results."""
    valuable = (file for file in files_of_run(run) if file.name in (WEIGHTS_FILE, RESULTS_FILE))
    parts = {file.relative_to(run).parts[0] for file in valuable}
    return sorted(parts | ({COMMITTED} if (run / COMMITTED).exists() else set()))


def check_is_free(path: PathLike, is_resumed: bool = False) -> None:
    """Refuses a folder that holds trained weights or results. One that holds only a replaced run
    was killed before its first save, and may be resumed."""
    taken = holds_training(Path(path))
    if not is_resumed and holds_training(Path(path, PREVIOUS)):
        taken.append(PREVIOUS)
    if taken:
        raise InputError(
            f"{path} already holds a run ({', '.join(taken)}); continue it with --resume, choose "
            f"another --output_dir, or pass --overwrite"
        )


def remove(files: Iterable[Path], root: Path, to: Path | None = None) -> None:
    """Deletes files or moves them `to` another root, and the folders that this leaves empty."""
    for file in files:
        place = file.relative_to(root)
        if to is None:
            file.unlink()
        else:
            (to / place).parent.mkdir(parents=True, exist_ok=True)
            file.rename(to / place)
        with suppress(OSError):
            for folder in place.parents[:-1]:
                (root / folder).rmdir()


def _numbered(run: Path) -> list[Path]:
    paths = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def _compared_runs(run: Path) -> Iterator[Path]:
    paths = sorted(run.glob("subnets/*/*"))
    return (path for path in paths if _COMPARED.fullmatch(f"{path.parent.name}/{path.name}"))
