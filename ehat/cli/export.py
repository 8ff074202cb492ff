"""Write one subnet as a standalone model, which transformers or ONNX Runtime can run.

Example: ehat export runs/mrpc --subnet search/best.json --output_dir small --onnx
"""

import argparse
from pathlib import Path

from ..errors import InputError
from ..folders import finish_writing
from ..models.model_files import SPACE_FILE, replaceable_model
from . import trained
from .flags import add_flag, chosen_backend

_TASK_SETTINGS = (
    "task",
    "text_columns",
    "label_column",
    "assin_target",
    "doc_stride",
    "source_lang",
    "target_lang",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "output_dir", None, "where to write the model")
    add_flag(parser, "onnx", False, "also write ONNX files, with dynamic batch and length")
    add_flag(parser, "overwrite", False, "replace an export that is already there")
    trained.add_arguments(parser, data_flags=[*trained.INPUT_FLAGS, "label_column"])


def run(args: argparse.Namespace) -> int:
    if args.output_dir is None:
        raise InputError("say where to write the model with --output_dir")
    folder, args.cpu, args.mixed_precision = Path(args.output_dir), True, "no"
    if (folder / SPACE_FILE).exists() or folder.resolve() == Path(args.run).resolve():
        raise InputError(f"{folder} holds a supernet; choose another --output_dir")
    if args.tokenizer_name and folder.resolve() == Path(args.tokenizer_name).resolve():
        raise InputError(f"the export would replace its tokenizer in {folder}")
    with chosen_backend(args):
        from ..exporting.onnx_files import check_installed
        from ..exporting.writer import export_subnet

        finish_writing(folder)
        replaceable_model(folder, args.overwrite)
        if args.onnx:
            check_installed()
        run = trained.open_trained(args)
        settings = {key: getattr(args, key) for key in _TASK_SETTINGS}
        settings["max_seq_length"] = run.config.max_seq_length
        parts = run.model, run.subnet, run.task, run.tokenizer
        done = export_subnet(*parts, settings, folder, args.onnx, args.overwrite)
    print(f"Exported {run.subnet}: {run.model.count_parameters(run.subnet):,} parameters")
    for runtime, difference in done.differences.items():
        print(f"In {runtime}, its logits are within {difference:.1e} of the supernet's.")
    remote = "" if done.is_stock else ", trust_remote_code=True"
    print(f"Load it with transformers.{done.loader}.from_pretrained({str(folder)!r}{remote})")
    return 0
