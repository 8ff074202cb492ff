"""Writes one subnet as a model that needs no eHAT."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from ..data.vocabulary import SPECIALS, Vocabularies
from ..models.checkpoints.export_spec import loader_of
from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.heads.causal_lm import llama_style
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..storage.folders import staged
from ..storage.model_files import replaceable_model, save_export_settings
from ..tasks.base.task import Task
from ..types import Record, Tokenizer
from .checks import batches_from_text, largest_difference
from .entry_points import caches_of, entry_points
from .gguf_files import write_gguf
from .onnx_files import open_onnx, write_onnx, write_quantised


class ExportResult(NamedTuple):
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
    """The files reach `folder` only once they have been loaded again and checked. `settings` are
    what eHAT's own commands need to run them. `finish` may add files, or refuse them all."""
    small = supernet.extract(subnet, shares_embedding=not supernet.is_encoder_decoder)
    task.ready_to_serve(small, tokenizer)
    plain, past = small.export_spec(), caches_of(small).past
    compare = partial(largest_difference, supernet, subnet, past)
    if small.round_to(dtype):
        compare = partial(largest_difference, small, small.full_subnet, past)
    with staged(folder, partial(replaceable_model, overwrite=overwrite)) as draft:
        small.save_export(draft, dtype)
        _save_tokenizer(tokenizer, small, draft)

        batches = batches_from_text(supernet, task, tokenizer, draft)
        points = entry_points(small.hf_model(draft), small)
        differences = {"PyTorch": compare(batches, points, "PyTorch")}
        if gguf:
            write_gguf(llama_style(small, "GGUF"), tokenizer, gguf, draft)
        if onnx:
            files = write_onnx(points, points, small, draft)
            differences["ONNX Runtime"] = compare(batches, open_onnx(files, draft), "ONNX")
        if quantize:
            write_quantised(files, draft)
            calls, runtime = (
                open_onnx(files, draft, quantised=True),
                f"ONNX Runtime with {quantize}",
            )
            differences[runtime] = compare(batches, calls, runtime, math.inf)
        if finish is not None:
            finish(draft)
        save_export_settings(draft, settings)
    size = small.count_parameters()
    return ExportResult(folder, subnet, size, loader_name(small), bool(plain.files), differences)


def loader_name(model: Supernet) -> str:
    return "SentenceTransformer" if model.is_embedder else loader_of(model.auto_class)


def _save_tokenizer(tokenizer: Tokenizer, model: Supernet, folder: Path) -> None:
    """GPT's have no padding token, without which they make no batches."""
    if isinstance(tokenizer, Vocabularies):
        tokenizer.save_pretrained(folder)
        source, target = (words.standalone() for words in tokenizer)
        if source.to_str() != target.to_str():
            target.save(str(folder / "target_tokenizer.json"))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=source,
            model_input_names=["input_ids", "attention_mask"],
            model_max_length=model.max_length,
            split_special_tokens=True,
            **dict(
                zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS, strict=True)
            ),
        )
    pad = model.config.pad_token_id
    # A word that became the padding token would be tokenised otherwise.
    if getattr(model, "pools_by_pad_id", False):
        special = tokenizer.added_tokens_decoder.get(pad)
        tokenizer.pad_token = special and special.content
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not model.token_types:  # transformers 4 would refuse them
        inputs = tokenizer.model_input_names
        tokenizer.model_input_names = [key for key in inputs if key != "token_type_ids"]
    # Most classes count padding among the positions.
    side = "left" if model.auto_class == "CausalLM" else "right"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    if not model.is_language_model and tokenizer.is_fast:  # some servers read tokenizer.json alone
        tokenizer("", truncation=True)
    save_tokenizer(tokenizer, folder)
