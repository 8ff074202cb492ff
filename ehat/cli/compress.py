"""Make a model faster on your texts, and say what that has cost.

Example: ehat compress MODEL --data reviews.csv --speedup 2 --output_dir small
"""

import argparse
import time

from ..api.options import RunOptions
from ..compressing.settings import Target
from . import flags
from .export import how_to_load

_READING = (
    *("task", "text_columns", "label_column", "label_columns", "labels", "skip_labels"),
    *("problem_type", "tokenizer_name", "max_seq_length", "cpu"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a folder, or a name on the hub")
    flags.add_flag(
        parser, "data", None, "a file of texts like those to be served; labels are optional"
    )
    flags.add_flag(parser, "output_dir", None, "where to write the run, and each target's model")
    flags.add_flag(parser, "minutes", 20.0, "the budget")
    flags.add_flag(parser, "seed", 42, "for the split and the order of the texts")
    flags.add_flag(parser, "overwrite", False, "begin anew where the folder holds a compression")
    flags.add_settings(parser.add_argument_group("the target"), Target)
    group = parser.add_argument_group("where the model and the file do not say")
    flags.add_settings(group, RunOptions, only=_READING)
    flags.add_common_flags(parser)


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    target, options = Target.of(vars(args)), flags.options_from(args, RunOptions)
    with flags.chosen_backend(args):
        from ..api.compressing import compress_since

        more = {key: vars(args)[key] for key in ("minutes", "seed", "overwrite")}
        done = compress_since(
            started, args.model, args.data, args.output_dir, target, options, **more
        )
    print(f"\n{done.summary}\nThe trade-off curve is in {done.report}")
    print(how_to_load(done.path, done.loader, done.needs_remote_code))
    flags.warn_of(done.warnings)
    return 0
