"""Find the best subnet of a trained supernet under limits on latency, parameters or FLOPs.

Example: ehat search runs/mrpc --latency_ms 30 --profile profile.csv --output_dir search
"""

import argparse
import sys
from pathlib import Path

from ..compat import hat_flags
from ..errors import InputError
from ..models.model_files import SPACE_FILE
from ..searching.settings import Limits, SearchSettings, TimingSettings
from . import profile, trained
from .flags import add_flag, add_settings, chosen_backend, settings_from
from .outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "output_dir", None, "where to write best.json, results.json and report.html")
    add_flag(parser, "profile", None, "from ehat profile, or HAT's; by default one is made here")
    add_flag(parser, "resume", False, "continue the search, or pick from a finished one's front")
    add_flag(parser, "overwrite", False, "replace a search that is already there")
    add_settings(parser.add_argument_group("limits"), Limits)
    add_settings(parser.add_argument_group("search"), SearchSettings)
    profile.add_timing_flags(parser)
    trained.add_arguments(parser, one_subnet=False)
    trained.add_device_flags(parser)
    hat_flags.add_space_flags(parser)
    for name in "restore_file", "write_config_path", "ckpt_path":  # HAT's
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    args.run = args.run or args.restore_file
    if args.run is None or args.output_dir is None:
        raise InputError("name the run to search, and where to write the results with --output_dir")
    if args.ckpt_path:
        print(
            "ehat: ckpt-path is not used: give that predictor's CSV as --profile", file=sys.stderr
        )
    if args.resume and args.overwrite:
        raise InputError("--resume and --overwrite contradict each other")
    if Path(args.output_dir, SPACE_FILE).exists():
        raise InputError(f"{args.output_dir} holds a supernet; choose another --output_dir")
    for kind in Limits, SearchSettings, TimingSettings:  # before the slow imports
        settings_from(args, kind)
    profile.check_samples(args.samples)
    if args.write_config_path:
        Path(args.write_config_path).parent.mkdir(parents=True, exist_ok=True)
        check_output(args.write_config_path, args)
    with chosen_backend(args):
        from .search_job import search

        search(args)
    return 0
