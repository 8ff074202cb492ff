"""Time subnets on this machine, and fit a latency predictor. No trained weights are needed.

Example: ehat profile runs/mrpc --samples 100 --output profile.csv
"""

import argparse
from pathlib import Path

from ..errors import InputError
from ..latency.settings import TimingOptions
from ..loading.options import RunOptions
from ..loading.outputs import check_output
from . import flags, hat_flags
from .flags import add_flag, add_settings, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "a run, a model, its config.json, or a profile to fit"
    parser.add_argument("run", metavar="RUN", nargs="?", help=help)
    add_flag(parser, "output", None, "a CSV file; one that exists is continued")
    add_flag(parser, "overwrite", False, "replace that file instead")
    add_flag(parser, "subnet_files", (), "time these subnets instead of sampled ones")
    add_flag(parser, "seed", 42, "for the sampled subnets")
    add_settings(parser, RunOptions, only=["space", "task", "cpu"])
    flags.add_common_flags(parser)
    add_settings(parser.add_argument_group("timing"), TimingOptions)
    group = parser.add_argument_group("a translation model from HAT's --configs, without RUN")
    add_flag(group, "vocab_size", None, "its tokens, if its data is not at hand", type=int)
    add_settings(group, RunOptions, only=flags.LANGUAGE_FLAGS)
    hat_flags.add_model_flags(group)


def run(args: argparse.Namespace) -> None:
    options = options_from(args, RunOptions, space=hat_flags.space(args))
    timing = options_from(args, TimingOptions)
    if args.config and not args.run and not args.given & hat_flags.ARCHITECTURE:
        args.run = args.output  # HAT's file for its predictor names a CSV, and no model
    with flags.chosen_backend(args):
        from ..api.profile import profile
        from ..latency.predictor import MIN_ROWS, Predictor
        from ..latency.profile_file import read_profile
        from .tables import print_timings

        if args.run and Path(args.run).suffix.lower() in (".csv", ".tsv"):
            predictor = Predictor(stored := read_profile(Path(args.run)), space=None)
            print(f"Predictor from {len(stored.latencies)} rows: {predictor.accuracy}")
            flags.print_warnings(predictor.warnings())
            return
        if args.output is None:
            raise InputError("name a .csv file for the profile with --output")
        if Path(args.output).is_file():
            check_output(args.output, args.config or ())
        source = args.run or hat_flags.new_model(args)
        keywords = {"subnets": args.subnet_files, "seed": args.seed, "overwrite": args.overwrite}
        result = profile(source, args.output, options, timing, **keywords)
    if len(result.timings) < MIN_ROWS:
        print_timings(result.timings)
    print(result.summary)
    flags.print_warnings(result.warnings)
