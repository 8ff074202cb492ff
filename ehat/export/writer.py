"""Writes one subnet as a model that needs no eHAT."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors.torch import save_file

from ..files import staged, write_json
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..tasks.vocabulary import SPECIALS, Vocabularies
from .checks import largest_difference
from .entry_points import caches_of, entry_points
from .onnx_files import write_onnx
from .plain import plain_twin

# Another export may lack these, and must not seem to have an earlier one's.
OPTIONAL_FILES = (
    *(f"{name}.onnx{end}" for name in ("model", "encoder", "decoder") for end in ("", ".data")),
    *("modeling_hat.py", "modeling_subnet.py"),
    *("dict.source.txt", "dict.target.txt", "target_tokenizer.json"),
)


class Exported(NamedTuple):
    loader: str
    is_stock: bool
    differences: dict[str, float]  # from the supernet's logits, by runtime


def export_subnet(
    supernet: Supernet,
    subnet: Architecture,
    tokenizer: Any,
    settings: dict[str, Any],
    folder: Path,
    onnx: bool,
) -> Exported:
    """The files reach `folder` only once they have been loaded again and checked. `settings` are
    what eHAT's own commands need to run them."""
    small = supernet.get_active_subnet(subnet)
    plain, past = plain_twin(small), caches_of(small).past
    with staged(folder) as draft:
        save_file(small.state_dict(), draft / "model.safetensors", {"format": "pt"})
        plain.config.save_pretrained(draft)
        shutil.copymode(draft / "config.json", draft / "model.safetensors")  # it is made private
        for name, code in plain.files.items():
            (draft / name).write_text(code, encoding="utf-8")
        _save_tokenizer(tokenizer, small, draft)
        write_json(draft / "run.json", settings)

        points = entry_points(plain.kind.from_pretrained(draft), small)
        differences = {"PyTorch": largest_difference(supernet, subnet, points, past, "PyTorch")}
        if onnx:
            calls = write_onnx(points, points, small, draft)
            differences["ONNX Runtime"] = largest_difference(supernet, subnet, calls, past, "ONNX")
        for name in OPTIONAL_FILES:
            (folder / name).unlink(missing_ok=True)
    return Exported(plain.loader, not plain.files, differences)


def _save_tokenizer(tokenizer: Any, model: Supernet, folder: Path) -> None:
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
            **dict(
                zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS, strict=True)
            ),
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if model.token_labels == "next":
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    tokenizer.save_pretrained(folder)
