"""The `ehat` command. Heavy libraries are imported only once a command runs."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import InputError
from . import average, check, evaluate, export, generate, predict, profile, search, train
from .flags import parse

COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "generate": generate,
    "profile": profile,
    "search": search,
    "export": export,
    "average": average,
    "check": check,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "ehat", description="Train, time, search and export supernets."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary, _, example = (command.__doc__ or "").partition("\n\n")
        command.add_arguments(
            commands.add_parser(
                name, help=summary, description=summary, epilog=example, allow_abbrev=False
            )
        )
    try:
        args = parse(parser, sys.argv[1:] if argv is None else argv)
        return COMMANDS[args.command].run(args)
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"ehat: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ehat: interrupted", file=sys.stderr)
        return 130
