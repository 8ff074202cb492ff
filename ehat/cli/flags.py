"""Flags that take dashes or underscores, or come from a YAML file."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..errors import InputError
from ..files import read_settings


def add_flag(
    parser: argparse.ArgumentParser, name: str, default: Any, help: str, **options: Any
) -> None:
    if isinstance(default, bool):
        options |= {"type": boolean, "nargs": "?", "const": True, "metavar": "0|1"}
    elif default is not None:
        options["type"] = type(default)
    if default is not None:
        help += f" (default: {default})"
    parser.add_argument(f"--{name}", default=default, help=help, **options)


def add_settings(parser: argparse.ArgumentParser, settings: Any) -> None:
    """Adds a flag for each field of a dataclass."""
    for spec in fields(settings):
        add_flag(
            parser, spec.name, spec.default, spec.metadata["help"], choices=spec.metadata["choices"]
        )


def boolean(text: str) -> bool:
    return bool(["0", "1", "false", "true"].index(text.lower()) % 2)


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line whose own flags override those of its `--config` file."""
    argv = [_underscored(word) for word in argv]
    args = parser.parse_args(argv)
    if getattr(args, "config", None) is None:
        return args
    from_file = []
    for key, value in read_settings(args.config).items():
        name = str(key).replace("-", "_")
        if name not in vars(args) or name in ("command", "config"):
            raise InputError(
                f"{args.config} has the key {key!r}, which is not a flag of the command"
            )
        if isinstance(value, list | dict):
            raise InputError(f"{args.config}: {key} takes one value, not a {type(value).__name__}")
        if value is False and not isinstance(getattr(args, name), bool):
            value = "no"  # YAML reads the word as a boolean
        if value is not None:
            from_file.append(f"--{name}={os.path.expanduser(str(value))}")  # noqa: PTH111
    return parser.parse_args([argv[0], *from_file, *argv[1:]])


def _underscored(word: str) -> str:
    name, equals, value = word.partition("=")
    return "--" + name[2:].replace("-", "_") + equals + value if word.startswith("--") else word
