"""Average the weights of a run's newest checkpoints, or of the given ones.

Example: ehat average runs/translation --last 10
"""

import argparse
from pathlib import Path

from ..errors import InputError
from .flags import add_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "a run, or checkpoints: eHAT's or HAT's"
    parser.add_argument("runs", metavar="RUN", nargs="+", help=help)
    add_flag(parser, "last", 10, "how many of the run's checkpoints/ to use")
    add_flag(parser, "output_dir", None, "where to write the model; by default RUN/average")
    add_flag(parser, "overwrite", False, "replace a model that is already there")


def run(args: argparse.Namespace) -> None:
    from ..storage.run_files import kept_checkpoints
    from ..training.checkpoints.averaging import average_checkpoints

    paths, output = list(map(Path, args.runs)), args.output_dir
    if len(paths) == 1:
        output, kept = output or paths[0] / "average", kept_checkpoints(paths[0])
        if not 1 <= args.last <= len(kept):
            raise InputError(
                f"--last is {args.last}, but {paths[0]} keeps {len(kept)} checkpoints; training "
                f"keeps as many as --save_total_limit says"
            )
        paths = kept[-args.last :]
    if output is None:
        raise InputError("say where to write the average with --output_dir")
    if any(Path(output).resolve() == path.resolve() for path in paths):
        raise InputError(f"the average would replace its input {output}")
    average_checkpoints(paths, Path(output), args.overwrite)
    print(f"Averaged {', '.join(path.name for path in paths)} into {output}")
