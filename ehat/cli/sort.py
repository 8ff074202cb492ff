"""Order a model's heads and neurons for cutting, and a Llama's channels and layers, untrained.

Example: ehat sort HuggingFaceTB/SmolLM2-135M --train_file text.txt --output_dir sorted
"""

import argparse

from ..errors import InputError
from ..loading.options import RunOptions
from .flags import add_flag, add_run_flags, chosen_backend, options_from, values_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "output_dir", None, "where to write the model")
    add_flag(parser, "sequences", 256, "of the training text, to measure on")
    add_flag(parser, "untie_head", False, "copy a tied output layer, so that the width can be cut")
    add_flag(parser, "overwrite", False, "replace a model that is already there")
    add_run_flags(parser, "train_file", "data_dir", "text_columns", "cpu", one_subnet=False)


def run(args: argparse.Namespace) -> None:
    if args.run is None or args.output_dir is None:
        raise InputError("name a model, and say where to write it with --output_dir")
    with chosen_backend(args):
        from ..api.sort import sort

        keywords = values_of(args, ["sequences", "untie_head", "overwrite"])
        folder = sort(args.run, args.output_dir, options_from(args, RunOptions), **keywords)
    print(f"Wrote {folder}, whose full model answers as before. Train, search or export it.")
