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
from ..loading.outputs import check_model_dir
from ..loading.sources import Source
from ..models.supernet import Supernet
from ..pruning.curvature import token_weights
from ..pruning.refitting import refitted
from ..settings import given
from ..spaces import Subnet
from ..storage.files import PathLike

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
    check_model_dir(folder, source, asked.get("tokenizer_name"), overwrite)
    if quantize not in (None, "int8"):
        raise InputError(f"quantize must be int8, not {quantize!r}")
    if onnx := onnx or bool(quantize):
        check_installed()
    loaded = LoadedModel(source, RunOptions.of(asked))
    settings = loaded.task_settings()
    model, chosen = loaded.model, loaded.subnet(subnet)
    if gguf is not None:
        check_writable(model, cast(Subnet, chosen), loaded.tokenizer, gguf)
    refit_model = _refitted_if_better(loaded, cast(Subnet, chosen), refit) if refit else None
    result = export_subnet(
        refit_model or model,
        refit_model.full_subnet if refit_model else chosen,
        folder,
        task=loaded.task,
        tokenizer=loaded.tokenizer,
        settings=settings,
        overwrite=overwrite,
        dtype=loaded.stored_dtype,
        onnx=onnx,
        gguf=gguf,
        quantize=quantize,
    )
    return result._replace(subnet=chosen)


def _refitted_if_better(loaded: LoadedModel, subnet: Subnet, count: int) -> Supernet | None:
    """Refits the subnet, and returns it only if that helps: a trained one may be better as is."""
    supernet = loaded.single_stack("refitting")
    if len(batches := loaded.calibration_batches(max(count, 0))) < 2:
        raise InputError(f"refitting needs more text than {count} such sequences give")
    divergence = TeacherDivergence(supernet, batches[::_HELD_OUT])
    del batches[::_HELD_OUT]
    (model,) = refitted(supernet, [subnet], batches, token_weights(supernet, batches))
    before, after = divergence(supernet, subnet), divergence(model)
    verdict = "" if after < before else ", so the subnet stays as it was"
    say(f"Refitting takes the held-out divergence from {before:.3g} to {after:.3g}{verdict}.")
    return model if after < before else None
