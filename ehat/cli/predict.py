"""Label new rows with a subnet of a trained supernet.

Example: ehat predict runs/mrpc --input pairs.tsv --output labels.csv
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import write_records
from . import trained
from .flags import add_flag, chosen_backend
from .outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser, data_flags=trained.INPUT_FLAGS)
    trained.add_device_flags(parser)
    add_flag(parser, "input", None, "a file like the task's own; labels are not needed")
    add_flag(parser, "output", None, "a .csv, .tsv or .jsonl file, instead of JSON lines on stdout")


def run(args: argparse.Namespace) -> int:
    if args.input is None:
        raise InputError("give the rows to label as --input")
    check_output(args.output, args)
    with chosen_backend(args):
        from ..tasks.evaluation import joined

        run = trained.open_trained(args)
        check_output(args.output, args, run.data_files)

        def predict(examples: Sequence[Any]) -> Any:
            outputs = run.forward(run.collate.inputs(examples), run.subnet)
            return joined(list(outputs.values())).float().cpu()

        size = run.config.per_gpu_eval_batch_size
        records = run.task.predict(Path(args.input), run.tokenizer, predict, size)
        if args.output:
            write_records(args.output, records)
        else:
            for record in records:
                print(json.dumps(record))
    return 0
