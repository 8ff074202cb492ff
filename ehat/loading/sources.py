"""Finds the weights and the space of what a caller names or holds in memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..models.checkpoints.hub import stored_files
from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.families import FAMILIES, IMAGE_MODELS, SEQ2SEQ_MODELS
from ..models.layers.hooks import check_nothing_added
from ..models.loading import load_tokenizer
from ..models.supernet import Supernet
from ..spaces import Space
from ..storage.files import PathLike
from ..storage.model_files import PROCESSOR_FILE, SPACE_FILE

Source = PathLike | torch.nn.Module | tuple[PreTrainedModel, PreTrainedTokenizerBase]
"""A run, a saved model or its name on the hub; or a model in memory, with its tokenizer or image
processor, or not. That may be a `SentenceTransformer`, a `CrossEncoder` or a pipeline too."""

IN_MEMORY = "model-in-memory"


@contextmanager
def on_disk(source: Source | None, needs_tokenizer: bool = True) -> Iterator[str | None]:
    """Yields the source's path or name. A model in memory is saved to a scratch folder, so it stays
    as it is and gives what its saved form would. Without a tokenizer, it takes its checkpoint's."""
    if _is_a(source, "sentence_transformers", "SentenceTransformer", "CrossEncoder"):
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, IN_MEMORY)
            cast(Any, source).save(str(folder), create_model_card=False)
            yield str(folder)
        return
    if _is_a(source, "transformers.pipelines", "Pipeline"):
        pipeline: Any = source
        source = pipeline.model, pipeline.image_processor or pipeline.tokenizer
    model, tokenizer = source if isinstance(source, tuple) else (source, None)
    if not isinstance(model, PreTrainedModel):
        if not isinstance(source, str | Path | None):
            raise InputError(f"a {type(model).__name__} is no path, and no model of transformers'")
        yield None if source is None else str(source)
        return
    if isinstance(model, Supernet):
        check_nothing_added(model)
    files = dict[str, bytes]()
    if model.config.model_type in IMAGE_MODELS:
        if tokenizer is None and model.name_or_path and not isinstance(model, Supernet):
            files = stored_files(model.name_or_path, [PROCESSOR_FILE], hub={})
    elif (
        tokenizer is None
        and needs_tokenizer
        and model.config.model_type in (*FAMILIES, *SEQ2SEQ_MODELS)
    ):
        if not model.name_or_path:
            raise InputError("the model came from no checkpoint, so pass (model, tokenizer)")
        tokenizer = load_tokenizer(model.name_or_path, model.config)
    with TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch, IN_MEMORY))
        for name, content in files.items():
            (folder / name).write_bytes(content)
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
        yield str(folder)


def origin_of(source: Source) -> str | None:
    """The name or path that a model was loaded from, if any."""
    if isinstance(source, str | Path):
        return str(source)
    model: Any = source[0] if isinstance(source, tuple) else source
    model = model if isinstance(model, torch.nn.Module) else model.model
    loaded = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return next((part.name_or_path for part in loaded), None) or None


def _is_a(source: object, module: str, *classes: str) -> bool:
    """Does `isinstance` without importing the module, as whoever holds such a thing has done."""
    imported = sys.modules.get(module)
    return imported is not None and isinstance(source, tuple(getattr(imported, x) for x in classes))


def space_of(model: Supernet, chosen: str | Space | None, folder: Path | None) -> Space:
    """Returns the chosen space, or else the one stored in `folder`, or else the model's default."""
    if isinstance(chosen, Space):
        chosen.check_fits(model.full_subnet)
        return chosen
    stored = folder / SPACE_FILE if folder and (folder / SPACE_FILE).is_file() else None
    default = "full" if hasattr(model.config, "ehat_shape") else "default"
    return model.load_space(chosen or stored or default)
