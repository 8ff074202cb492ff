"""Saves an export's tokenizer, and checks that the saved copy gives eHAT's ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from transformers.models.auto import AutoTokenizer

from ...errors import InputError
from ...models.checkpoints.tokenizer_files import save_tokenizer
from ...models.input_format import TextFormat
from ...models.supernet import Supernet
from ...types import Batch, Tokenizer
from .task import Preprocessor, Task

_LONGEST_ROW = 512  # that is run, since attention's memory may grow with its square
_TEXTS = ("a b", "  A naïve café\tcosts 3.50 €, a 東京 one\nmore. ", "a </s> [SEP] <|endoftext|> b")


def save_for_serving(tokenizer: Tokenizer, model: Supernet, folder: Path) -> None:
    """Saves it so that it makes batches, for which a GPT's tokenizer lacks a padding token."""
    pad = model.config.pad_token_id
    # A word that became the padding token would be tokenised otherwise.
    if getattr(model, "pools_by_pad_id", False):
        special = tokenizer.added_tokens_decoder.get(pad)
        tokenizer.pad_token = special and special.content
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not cast(TextFormat, model.input_format).token_types:  # transformers 4 would refuse them
        inputs = tokenizer.model_input_names
        tokenizer.model_input_names = [key for key in inputs if key != "token_type_ids"]
    # Most classes count padding among the positions.
    side = "left" if model.auto_class == "CausalLM" else "right"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    if not model.is_language_model and tokenizer.is_fast:  # some servers read tokenizer.json alone
        tokenizer("", truncation=True)
    save_tokenizer(tokenizer, folder)


def batches_from_text(
    task: Task[Preprocessor], tokenizer: Preprocessor, model: Supernet, export: Path
) -> list[Batch]:
    """Batches from the export's tokenizer, which must give the ids that eHAT's commands do."""
    served = AutoTokenizer.from_pretrained(export, config=model.config)
    groups: list[list[Sequence[str]]] = [[[text] for text in _TEXTS]]
    if cuts := not model.is_language_model:  # these tasks cut their texts, and take pairs
        long = "a b c d " * task.max_length
        groups[0].append([long])
        if task.max_length - served.num_special_tokens_to_add(pair=True) >= 2:
            groups.append([_TEXTS[:2], (long, _TEXTS[2])])
    if cast(TextFormat, model.input_format).end_id is not None:  # each row must have as many
        groups = [[texts] for group in groups for texts in group]
    batches, length = [], min(model.max_length, _LONGEST_ROW)
    for group in groups:
        rows = []
        for texts, ids in zip(group, task.encode_texts(group, tokenizer), strict=True):
            if (row := served(*texts, truncation=cuts, verbose=False))["input_ids"] != ids:
                raise InputError(
                    f"the export's tokenizer gives other ids than eHAT for {texts[0][:50]!r}, so "
                    f"nothing was written"
                )
            rows.append(
                {
                    key: x if len(x) <= length else [*x[: length - 1], x[-1]]
                    for key, x in row.items()
                }
            )
        pads = bool(served.pad_token)
        padded = served.pad(rows if pads else rows[:1], padding=pads, return_tensors="pt")
        batch = model.example_inputs(*padded["input_ids"].shape)
        # Of the inputs that the tokenizer does not make, a decoder's stay and the rest are zeros.
        zeros = {k: x.new_zeros(x.shape) for k, x in batch.items() if not k.startswith("decoder")}
        batches.append({key: padded.get(key, zeros.get(key, x)) for key, x in batch.items()})
    return batches
