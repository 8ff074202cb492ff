"""Make a model faster on your texts or images, and say what that has cost.

Example: ehat compress MODEL --data reviews.csv --speedup 2 --output_dir small
"""

import argparse
import time

from ..compression.settings import Target
from ..loading.options import RunOptions
from . import flags
from .flags import add_flag, add_settings

_RUN_FLAGS = (
    *("task", "text_columns", "label_column", "label_columns", "labels", "skip_labels"),
    *("problem_type", "tokenizer_name", "max_seq_length", "cpu", "validation_file"),
    *("prefix", "source_lang", "target_lang", "candidate_labels", "hypothesis_template"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a folder, or a name on the hub")
    add_flag(parser, "data", None, "a file of texts or a folder of images, like those to be served")
    add_flag(parser, "output_dir", None, "where to write the run, and each target's model")
    add_flag(parser, "minutes", 20.0, "the budget; more than the folder has had train further")
    add_flag(parser, "seed", 42, "for the split and the order of the texts")
    add_flag(parser, "overwrite", False, "begin anew where the folder holds a compression")
    add_settings(parser.add_argument_group("the target"), Target)
    group = parser.add_argument_group("where the model and the file do not say")
    add_settings(group, RunOptions, only=_RUN_FLAGS, chosen_later=["max_seq_length"])
    flags.add_common_flags(parser)


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    target, options = Target.of(vars(args)), flags.options_from(args, RunOptions)
    with flags.chosen_backend(args):
        from ..api.compress import compress

        keywords = flags.values_of(args, ["minutes", "seed", "overwrite"])
        keywords["started"] = started  # so that the budget also pays for importing the libraries
        result = compress(args.model, args.data, args.output_dir, target, options, **keywords)
    print(f"\n{result.summary}\nThe report is {result.report}")
    print(f"Load it with {result.loading_call}")
    flags.print_warnings(result.warnings)
