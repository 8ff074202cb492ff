"""Writes one subnet as a standalone model."""

from pathlib import Path
from typing import cast

import torch

from ..distillation.divergence import TeacherDivergence
from ..errors import InputError, say
from ..exporting.gguf_files import check_writable
from ..exporting.onnx_files import check_installed
from ..exporting.writer import ExportResult, export_subnet
from ..loading.loaded_model import LoadedModel, SubnetLike
from ..loading.options import RunOptions
from ..loading.outputs import check_is_no_source
from ..loading.sources import Source
from ..models.supernet import Supernet
from ..pruning.curvature import token_weights
from ..pruning.refitting import refitted
from ..settings import given
from ..spaces import Subnet
from ..storage.files import PathLike
from ..storage.folders import finish_writing
from ..storage.model_files import replaceable_model

_HELD_OUT = 8  # one batch in so many


@torch.inference_mode(False)
def export(
    source: Source,
    output_dir: PathLike,
    options: RunOptions | None = None,
    *,
    subnet: SubnetLike = "largest",
    onnx: bool = False,
    overwrite: bool = False,
    gguf: str | None = None,
    refit: int = 0,
    quantize: str | None = None,
) -> ExportResult:
    """Writes a model that transformers loads, and with `onnx` files for ONNX Runtime too.
    `quantize="int8"` writes those, and a quantised copy of each.

    With `refit`, the subnet is first fitted to the full model on so many training sequences.
    A Llama-style model may also be written for llama.cpp, with `gguf` as f16, q8_0 or q4_0.
    """
    folder, asked = Path(output_dir), given(options)
    asked |= {"cpu": True, "mixed_precision": "no"}
    check_is_no_source(folder, source, asked.get("tokenizer_name"))
    finish_writing(folder)
    replaceable_model(folder, overwrite)
    if quantize not in (None, "int8"):
        raise InputError(f"quantize must be int8, not {quantize!r}")
    if onnx := onnx or bool(quantize):
        check_installed()
    run = LoadedModel(source, RunOptions.of(asked))
    settings = run.task_settings()
    model, chosen = run.model, run.subnet(subnet)
    if gguf is not None:
        check_writable(model, cast(Subnet, chosen), run.tokenizer, gguf)
    better = _refitted_if_better(run, cast(Subnet, chosen), refit) if refit else None
    done = export_subnet(
        better or model,
        better.full_subnet if better else chosen,
        folder,
        task=run.task,
        tokenizer=run.tokenizer,
        settings=settings,
        overwrite=overwrite,
        dtype=run.stored_dtype,
        onnx=onnx,
        gguf=gguf,
        quantize=quantize,
    )
    return done._replace(subnet=chosen)


def _refitted_if_better(run: LoadedModel, subnet: Subnet, count: int) -> Supernet | None:
    """A subnet that has been trained may already be better than the fit."""
    supernet = run.single_stack("refitting")
    if len(batches := run.calibration_batches(max(count, 0))) < 2:
        raise InputError(f"refitting needs more text than {count} such sequences give")
    divergence = TeacherDivergence(supernet, batches[::_HELD_OUT])
    del batches[::_HELD_OUT]
    (model,) = refitted(supernet, [subnet], batches, token_weights(supernet, batches))
    before, after = divergence(supernet, subnet), divergence(model)
    verdict = "" if after < before else ", so the subnet stays as it was"
    say(f"Refitting takes the held-out divergence from {before:.3g} to {after:.3g}{verdict}.")
    return model if after < before else None
