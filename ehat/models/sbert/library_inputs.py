"""Has sentence-transformers prepare the inputs of a model that it does not merely tokenise for."""

import copy
import json
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import TemplateError
from torch import nn
from transformers.models.auto import AutoConfig

from ...errors import InputError
from ...iteration import batched
from ...storage.model_files import LIMITS_FILE
from ...types import Config, Example, RecordLike, Tokenizer
from ..checkpoints.tokenizer_files import save_tokenizer

_AT_ONCE = 32  # rows, since it pads them


def prepared(
    rows: Sequence[str | tuple[str, ...]],
    tokenizer: Tokenizer,
    *,
    model_type: str,
    settings: RecordLike,
    prompt: str | None,
    role: str | None = None,
) -> list[Example]:
    """The rows' ids, by a Transformer module of these `settings`. A `role` is query or document."""
    module, examples = _module(tokenizer, model_type, json.dumps(settings)), list[Example]()
    for part in batched(rows, _AT_ONCE):
        try:
            batch = module.preprocess(part, prompt=prompt, task=role)
        except (ValueError, TemplateError) as error:
            raise InputError(f"sentence-transformers cannot prepare the inputs: {error}") from error
        keys = [key for key in ("input_ids", "token_type_ids") if key in batch]
        for row, is_real in enumerate(batch["attention_mask"].bool()):
            examples.append({key: batch[key][row, is_real].tolist() for key in keys})
    return examples


@lru_cache(maxsize=2)
def _module(tokenizer: Tokenizer, model_type: str, settings: str) -> Any:
    if not find_spec("sentence_transformers"):
        raise InputError(
            "the model's inputs go through a template, a prompt or other settings of "
            "sentence-transformers, which needs: pip install sentence-transformers"
        )
    from sentence_transformers.base.modules import Transformer

    class WithoutWeights(Transformer):
        def _load_model(
            self, name: str, task: str, config: Config, *_: object, **__: object
        ) -> nn.Module:
            (holder := nn.Identity()).config = config
            return holder

    if tokenizer.pad_token is None:  # as an export's gets
        (tokenizer := copy.deepcopy(tokenizer)).pad_token = tokenizer.eos_token
    with TemporaryDirectory() as name:
        save_tokenizer(tokenizer, folder := Path(name))
        AutoConfig.for_model(model_type).save_pretrained(folder)
        (folder / LIMITS_FILE).write_text(settings, encoding="utf-8")
        return WithoutWeights.load(name)
