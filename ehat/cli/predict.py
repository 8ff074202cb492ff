"""Label new rows with a subnet of a trained supernet.

Example: ehat predict runs/mrpc --input pairs.tsv --output labels.csv
"""

import argparse
import json

from ..errors import InputError
from ..loading.options import RunOptions
from ..storage.files import write_records
from . import flags
from .flags import add_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run_flags(parser, *flags.INPUT_FLAGS, *flags.DEVICE_FLAGS)
    add_flag(parser, "input", None, "a file or folder like the task's own; labels are not needed")
    add_flag(parser, "output", None, "a .csv, .tsv or .jsonl file, instead of JSON lines on stdout")


def run(args: argparse.Namespace) -> None:
    if args.input is None:
        raise InputError("give the rows to label as --input")
    flags.check_output_flag(args)
    with flags.chosen_backend(args):
        from ..api.predict import predict
        from ..loading.loaded_model import LoadedModel

        loaded = LoadedModel(args.run, flags.options_from(args, RunOptions))
        flags.check_output_flag(args, loaded.data_files)
        predictions = predict(loaded, args.input, subnet=args.subnet)
        if args.output:
            write_records(args.output, predictions)
        else:
            for prediction in predictions:
                print(json.dumps(prediction))
