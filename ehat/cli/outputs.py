"""Keeps a command's output file off its inputs."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError
from ..models.model_files import files_of_checkpoint
from ..training.run_files import files_of_run

_INPUT_FLAGS = (
    *("run", "input", "config", "subnet", "subnet_files", "space", "profile"),
    *("train_file", "validation_file"),
)


def check_output(path: str | None, args: argparse.Namespace, also: Iterable[Path] = ()) -> None:
    """Before the work, not after it. A run's files count as inputs, and so does its data once
    `args` knows of that."""
    if path is None:
        return
    output, inputs = Path(path), list(also)
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")
    for value in filter(None, (getattr(args, flag, None) for flag in _INPUT_FLAGS)):
        inputs += map(Path, value if isinstance(value, list | tuple) else [value])
    for name in filter(None, (args.run, getattr(args, "tokenizer_name", None))):
        folder = Path(name)
        inputs += [
            *files_of_checkpoint(folder),
            *files_of_run(folder),
            *files_of_run(folder.parent),
        ]
        inputs += [*folder.glob("*.safetensors*"), *folder.glob("*.bin")]
    for source in inputs:
        is_same = output.is_file() and os.path.isfile(source) and output.samefile(source)  # noqa: PTH113
        if is_same or (output.resolve() == source.resolve() and not output.exists()):
            raise InputError(f"the output {path} would replace the input {source}")
