"""Write one subnet as a standalone model, which transformers, ONNX Runtime or llama.cpp can run.

Example: ehat export runs/mrpc --subnet search/best.json --output_dir small --onnx
"""

import argparse

from ..errors import InputError
from ..exporting.snippets import loading_call
from ..loading.options import RunOptions
from .flags import INPUT_FLAGS, add_flag, add_run_flags, chosen_backend, options_from, values_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "output_dir", None, "where to write the model")
    add_flag(parser, "onnx", False, "also write ONNX files, with dynamic batch and length")
    add_flag(parser, "quantize", None, "also write them quantised", choices=["int8"])
    add_flag(parser, "gguf", None, "also write model.gguf for llama.cpp: f16, q8_0 or q4_0")
    add_flag(parser, "refit", 0, "first fit the subnet on this many training sequences")
    add_flag(parser, "overwrite", False, "replace an export that is already there")
    add_run_flags(parser, *INPUT_FLAGS, "label_column", "train_file")


def run(args: argparse.Namespace) -> None:
    if args.output_dir is None:
        raise InputError("say where to write the model with --output_dir")
    with chosen_backend(args):
        from ..api.export import export

        keywords = values_of(args, ["subnet", "onnx", "overwrite", "gguf", "refit", "quantize"])
        result = export(args.run, args.output_dir, options_from(args, RunOptions), **keywords)
    print(f"Exported {result.subnet}: {result.parameters:,} parameters")
    for runtime, difference in result.differences.items():
        print(f"In {runtime}, its outputs are within {difference:.1e} of the supernet's.")
    print(f"Load it with {loading_call(result.path, result.loader, result.needs_remote_code)}")
