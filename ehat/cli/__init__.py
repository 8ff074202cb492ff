"""The `ehat` command. Heavy libraries are imported only once a command runs."""

import argparse
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..errors import InputError, shortened
from .flags import parse

_NAMES = ("compress", "sort", "train", "eval", "predict", "generate", "profile", "search", "export")
COMMANDS = {
    name: import_module(".evaluate" if name == "eval" else f".{name}", __name__)
    for name in (*_NAMES, "average", "check", "tune")
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exits with one line. The usage's hundred flags would bury the message."""
        self.exit(2, f"ehat: error: {shortened(message)}; see {self.prog} --help\n")


def build_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Returns the program's parser, and each command's by name."""
    parser = _Parser(
        "ehat",
        description="Compress a model; or train, time, search and export supernets.",
        epilog="Each command's --help has an example.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary, _, example = (command.__doc__ or "").partition("\n\n")
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary}\n\n{example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        needed = [str(action.metavar) for action in subparser._get_positional_actions()]
        subparser.usage = " ".join([subparser.prog, *needed, "[flags]"])
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 0 unless its `run` returns another."""
    notices, handler = logging.getLogger("ehat"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("ehat: %(message)s"))
    before = notices.handlers, notices.propagate
    notices.handlers, notices.propagate = [handler], False
    try:
        args = parse(*build_parsers(), sys.argv[1:] if argv is None else argv)
        return COMMANDS[args.command].run(args) or 0
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"ehat: error: {shortened(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ehat: interrupted", file=sys.stderr)
        return 130
    finally:
        notices.handlers, notices.propagate = before
