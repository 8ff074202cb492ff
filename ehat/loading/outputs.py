"""Keeps an output file off the inputs."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..data.options import DataOptions
from ..errors import InputError
from ..storage.files import PathLike
from ..storage.model_files import SPACE_FILE, files_of_checkpoint
from ..storage.run_files import files_of_run
from ..types import RecordLike

_SPLIT = re.compile(
    r"(train\d*|valid|val|dev|dict)(_(mis)?matched|-v\d\.\d)?"
    r"\.(tsv|json|txt|\w\w(\.txt)?|\w+-\w+\.\w+(\.bin|\.idx)?)"
)


def data_files(stored: RecordLike) -> list[Path]:
    """Those that a run was trained or scored on."""
    named = filter(None, [*stored.get("train_file", ()), stored.get("validation_file")])
    shards = DataOptions(data_dir=stored.get("data_dir")).shards
    found = (Path(file) for shard in shards for file in glob.glob(f"{glob.escape(shard)}/*"))  # noqa: PTH207
    return [*map(Path, named), *(file for file in found if _SPLIT.fullmatch(file.name))]


def check_output(path: PathLike | None, inputs: Iterable[object]) -> None:
    """Before the work, not after it. A folder among the inputs stands for its model and run."""
    if path is None:
        return
    output, files = Path(path), [Path(one) for one in inputs if isinstance(one, str | Path)]
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")
    for own in [file for file in files if os.path.isdir(file)]:  # noqa: PTH112
        files += [*files_of_checkpoint(own), *files_of_run(own), *files_of_run(own.parent)]
        files += [*own.glob("*.safetensors*"), *own.glob("*.bin")]
    for source in files:
        is_same = output.is_file() and os.path.isfile(source) and output.samefile(source)  # noqa: PTH113
        if is_same or (output.resolve() == source.resolve() and not output.exists()):
            raise InputError(f"the output {path} would replace the input {source}")


def check_is_no_source(folder: Path, source: object, tokenizer: str | None) -> None:
    is_the_source = isinstance(source, str | Path) and folder.resolve() == Path(source).resolve()
    if is_the_source or (folder / SPACE_FILE).exists():
        raise InputError(f"{folder} holds a supernet; choose another --output_dir")
    if tokenizer and folder.resolve() == Path(tokenizer).resolve():
        raise InputError(f"the export would replace its tokenizer in {folder}")
