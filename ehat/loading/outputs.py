"""Keeps an output file off the inputs."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..data.options import DataOptions
from ..errors import InputError
from ..storage.files import PathLike
from ..storage.folders import finish_writing
from ..storage.model_files import SPACE_FILE, files_of_checkpoint, replaceable_model
from ..storage.run_files import files_of_run
from ..types import RecordLike

_SPLIT = re.compile(
    r"(train\d*|valid|val|dev|dict)(_(mis)?matched|-v\d\.\d)?"
    r"\.(tsv|json|txt|\w\w(\.txt)?|\w+-\w+\.\w+(\.bin|\.idx)?)"
)


def data_files(stored: RecordLike) -> list[Path]:
    """Returns the files that a run was trained or scored on."""
    named = filter(None, [*stored.get("train_file", ()), stored.get("validation_file")])
    shards = DataOptions(data_dir=stored.get("data_dir")).shards
    files = (Path(file) for shard in shards for file in glob.glob(f"{glob.escape(shard)}/*"))  # noqa: PTH207
    return [*map(Path, named), *(file for file in files if _SPLIT.fullmatch(file.name))]


def check_output(path: PathLike | None, inputs: Iterable[object]) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input. A
    folder among the inputs stands for its model and run."""
    if path is None:
        return
    output, files = Path(path), [Path(name) for name in inputs if isinstance(name, str | Path)]
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")
    for folder in [file for file in files if os.path.isdir(file)]:  # noqa: PTH112
        files += [*files_of_checkpoint(folder), *files_of_run(folder), *files_of_run(folder.parent)]
        files += [*folder.glob("*.safetensors*"), *folder.glob("*.bin")]
    for source in files:
        is_same = output.is_file() and os.path.isfile(source) and output.samefile(source)  # noqa: PTH113
        if is_same or (output.resolve() == source.resolve() and not output.exists()):
            raise InputError(f"the output {path} would replace the input {source}")


def check_model_dir(folder: Path, source: object, tokenizer: str | None, overwrite: bool) -> None:
    """Refuses, before any work, a folder that holds an input, or a model that must stay."""
    is_the_source = isinstance(source, str | Path) and folder.resolve() == Path(source).resolve()
    if is_the_source or (folder / SPACE_FILE).exists():
        raise InputError(f"{folder} holds a supernet; choose another --output_dir")
    if tokenizer and folder.resolve() == Path(tokenizer).resolve():
        raise InputError(f"the export would replace its tokenizer in {folder}")
    finish_writing(folder)
    replaceable_model(folder, overwrite)
