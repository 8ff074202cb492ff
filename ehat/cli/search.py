"""Find the best subnet of a trained supernet under limits on latency, parameters or FLOPs.

Example: ehat search runs/mrpc --latency_ms 30 --profile profile.csv --output_dir search
"""

import argparse
from pathlib import Path

from ..errors import InputError, notify
from ..latency.settings import TimingOptions
from ..loading.options import RunOptions
from ..loading.outputs import check_output
from ..searching.settings import Limits, SearchSettings
from . import flags, hat_flags
from .flags import add_flag, add_settings, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "output_dir", None, "where to write best.json, results.json and report.html")
    add_flag(parser, "profile", None, "from ehat profile, or HAT's; by default one is made here")
    add_flag(parser, "resume", False, "continue the search, or pick from a finished one's front")
    add_flag(parser, "overwrite", False, "replace a search that is already there")
    for title, kind in ("limits", Limits), ("search", SearchSettings), ("timing", TimingOptions):
        add_settings(parser.add_argument_group(title), kind)
    flags.add_run_flags(parser, *flags.SCORING_FLAGS, *flags.DEVICE_FLAGS, one_subnet=False)
    hat_flags.add_size_flags(parser, hat_flags.SPACE_KEYS)
    for name in "restore_file", "write_config_path", "ckpt_path":  # HAT's
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    if (source := args.run or args.restore_file) is None or args.output_dir is None:
        raise InputError("name the run to search, and where to write the results with --output_dir")
    if args.ckpt_path:
        notify("ckpt-path is not used: give that predictor's CSV as --profile")
    if args.write_config_path and Path(args.write_config_path).exists():
        check_output(args.write_config_path, args.config or ())
    options = options_from(args, RunOptions, space=hat_flags.space(args))
    limits, settings = options_from(args, Limits), options_from(args, SearchSettings)
    timing = options_from(args, TimingOptions)
    keywords = flags.values_of(args, ["profile", "resume", "overwrite", "write_config_path"])
    with flags.chosen_backend(args):
        from ..api.search import search

        result = search(source, args.output_dir, options, limits, settings, timing, **keywords)
    print(result.summary)
    flags.print_warnings(result.warnings)
    print(f"The winner is {result.path / 'best.json'}; see {result.path / 'report.html'}")
