"""Writes one subnet as a model that needs no eHAT."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ..models.supernet import Supernet
from ..spaces import Architecture
from ..storage.folders import staged
from ..storage.model_files import replaceable_model, save_export_settings
from ..tasks.base.task import Task
from ..types import Record, Tokenizer
from .checks import largest_difference
from .entry_points import caches_of, entry_points
from .gguf_files import write_gguf
from .onnx_files import open_onnx, write_onnx, write_quantised


class ExportResult(NamedTuple):
    """What `export` returns."""

    path: Path
    subnet: Architecture
    parameters: int
    loader: str  # the class that loads it
    needs_remote_code: bool
    differences: dict[str, float]  # from the supernet's logits, by runtime


def export_subnet(
    supernet: Supernet,
    subnet: Architecture,
    folder: Path,
    *,
    task: Task,
    tokenizer: Tokenizer,
    settings: Record,
    overwrite: bool,
    dtype: torch.dtype = torch.float32,
    onnx: bool = False,
    gguf: str | None = None,
    quantize: str | None = None,
    finish: Callable[[Path], None] | None = None,
) -> ExportResult:
    """Writes the subnet's files, which reach `folder` only once they are loaded again and checked.
    `settings` are what eHAT's commands need to run them. `finish` may add files, or refuse all."""
    small = supernet.extract(subnet, shares_embedding=True)
    task.ready_to_serve(small, tokenizer)
    past = caches_of(small).past
    compare = partial(largest_difference, supernet, subnet, past)
    if small.round_to(dtype):
        compare = partial(largest_difference, small, small.full_subnet, past)
    with staged(folder, partial(replaceable_model, overwrite=overwrite)) as draft:
        small.save_export(draft, dtype)
        batches = task.export_tokenizer(tokenizer, small, draft)
        points = entry_points(small.hf_model(draft), small)
        differences = {"PyTorch": compare(batches, points, "PyTorch")}
        if gguf:
            write_gguf(small, tokenizer, gguf, draft)
        if onnx:
            files = write_onnx(points, points, small, draft)
            differences["ONNX Runtime"] = compare(batches, open_onnx(files, draft), "ONNX")
        if quantize:
            write_quantised(files, draft)
            calls = open_onnx(files, draft, quantised=True)
            runtime = f"ONNX Runtime with {quantize}"
            differences[runtime] = compare(batches, calls, runtime, tolerance=math.inf)
        if finish is not None:
            finish(draft)
        save_export_settings(draft, settings)
    return ExportResult(
        path=folder,
        subnet=subnet,
        parameters=small.count_parameters(),
        loader=small.loader_name,
        needs_remote_code=bool(small.export_spec().files),
        differences=differences,
    )
