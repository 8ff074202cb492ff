"""Score subnets of a trained supernet, with the weights that they inherit.

Example: ehat eval runs/mrpc --subnet small.json
"""

import argparse
import json
from typing import Any

from ..errors import InputError, notify
from ..files import write_records
from . import trained
from .flags import add_flag, chosen_backend
from .outputs import check_output

MAX_SAMPLES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    trained.add_device_flags(parser)
    add_flag(parser, "samples", 0, "a table of this many subnets of the space, or of all it has")
    add_flag(parser, "output", None, "also write the scores as .csv, .tsv or .jsonl")
    add_flag(
        parser, "flops_length", None, "by default max_seq_length, or 30 to translate", type=int
    )
    trained.add_decoding_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.samples <= MAX_SAMPLES:
        raise InputError(f"samples must be 0 to {MAX_SAMPLES}, not {args.samples}")
    if args.samples and "subnet" in args.given:
        raise InputError("--samples and --subnet both choose what to score")
    check_output(args.output, args)
    with chosen_backend(args):
        from ..tasks.noise import score_doubts

        run = trained.open_trained(args)
        dev = run.first_dev_set
        check_output(args.output, args, [*run.task.files_found, *run.data_files])
        records = _score(args, run)
    if args.samples:
        from .tables import print_scores

        print_scores(records)
    else:
        print(json.dumps(records[0]))
    if doubts := [doubt for record in records for doubt in score_doubts(record, dev)]:
        which = (
            f"{len(doubts)} of the subnets may have learned nothing; in one, "
            if args.samples
            else ""
        )
        notify(f"warning: {which}{doubts[0]}")
    if args.output:
        write_records(args.output, records)
    return 0


def _score(args: argparse.Namespace, run: trained.Trained) -> list[dict[str, Any]]:
    from tqdm.auto import tqdm

    model, length = run.model, args.flops_length or run.task.typical_length
    evaluate = run.evaluator()
    subnets = run.space.sample_distinct(args.samples, seed=0) or [run.subnet]
    subnets.sort(key=lambda subnet: -model.count_flops(subnet, length))
    return [
        {
            **evaluate(subnet),
            **run.task.score_generated(run.tokenizer, trained.text_generator(args, run, subnet)),
            "parameters": model.count_parameters(subnet),
            "parameters_without_embeddings": model.count_parameters(subnet, embeddings=False),
            "flops": model.count_flops(subnet, length),
            "flops_share": model.count_flops(subnet, length)
            / model.count_flops(run.space.largest, length),
            "subnet": subnet.to_dict(),
        }
        for subnet in tqdm(subnets, unit="subnet", leave=False, disable=None)
    ]
