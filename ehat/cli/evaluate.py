"""Score subnets of a trained supernet, with the weights that they inherit.

Example: ehat eval runs/mrpc --subnet small.json
"""

import argparse
import json

from ..errors import InputError
from ..loading.options import RunOptions
from ..models.decoding.settings import GenerationSettings
from ..storage.files import write_records
from . import flags
from .flags import add_flag, options_from

MAX_SAMPLES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run_flags(parser, *flags.SCORING_FLAGS, *flags.DEVICE_FLAGS)
    add_flag(parser, "samples", 0, "a table of this many subnets of the space, or of all it has")
    add_flag(parser, "output", None, "also write the scores as .csv, .tsv or .jsonl")
    add_flag(parser, "flops_length", None, "by default the run's, or 30 to translate", type=int)
    flags.add_decoding_flags(parser)


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.samples <= MAX_SAMPLES:
        raise InputError(f"samples must be 0 to {MAX_SAMPLES}, not {args.samples}")
    if args.samples and "subnet" in args.given:
        raise InputError("--samples and --subnet both choose what to score")
    flags.check_output_flag(args)
    with flags.chosen_backend(args):
        from ..api.evaluate import evaluate
        from ..loading.loaded_model import LoadedModel
        from .tables import print_scores, record_of

        loaded = LoadedModel(args.run, options_from(args, RunOptions))
        flags.check_output_flag(args, loaded.input_files())
        subnets = loaded.space.sample_distinct(args.samples, seed=0) or [args.subnet]
        decoding, length = options_from(args, GenerationSettings), args.flops_length
        results = evaluate(loaded, subnets=subnets, decoding=decoding, flops_length=length)
    results.sort(key=lambda result: -result.flops)
    if args.samples:
        print_scores(results)
    else:
        print(json.dumps(record_of(results[0])))
    warnings = [warning for result in results for warning in result.warnings]
    preface = f"{len(warnings)} of the subnets may have learned nothing; in one, "
    if warnings:
        flags.print_warnings([preface + warnings[0] if args.samples else warnings[0]])
    if args.output:
        write_records(args.output, map(record_of, results))
