"""Saves an export's tokenizer, and checks that the saved copy gives eHAT's ids."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from transformers.models.auto import AutoTokenizer

from ...errors import InputError
from ...models.checkpoints.tokenizer_files import save_tokenizer
from ...models.input_format import TextFormat
from ...models.supernet import Supernet
from ...types import Batch, Tokenizer

Encode = Callable[[Sequence[Sequence[str]]], list[list[int]]]
_LONGEST_ROW = 512  # that is run, since attention's memory may grow with its square
_TEXTS = ("a b", "  A naïve café\tcosts 3.50 €, a 東京 one\nmore. ", "a </s> [SEP] <|endoftext|> b")


def save_for_serving(tokenizer: Tokenizer, model: Supernet, folder: Path) -> None:
    """GPT's tokenizers have no padding token, without which they make no batches."""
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
    model: Supernet, max_length: int, encode: Encode, export: Path
) -> list[Batch]:
    """Made by the export's own tokenizer, which must give the ids that eHAT's commands do."""
    theirs = AutoTokenizer.from_pretrained(export, config=model.config)
    groups: list[list[Sequence[str]]] = [[[text] for text in _TEXTS]]
    room = max_length - theirs.num_special_tokens_to_add(pair=True)
    if cuts := not model.is_language_model:  # these tasks cut their texts, and take pairs
        long = "a b c d " * max_length
        groups[0].append([long])
        groups += [[_TEXTS[:2], (long, _TEXTS[2])]] if room >= 2 else []
    batches = []
    for texts in groups:
        rows = [theirs(*own, truncation=cuts, verbose=False) for own in texts]
        for own, row, ids in zip(texts, rows, encode(texts), strict=True):
            if row["input_ids"] != ids:
                raise InputError(
                    f"the export's tokenizer gives other ids than eHAT for {own[0][:50]!r}, so "
                    f"nothing was written"
                )
        rows = [
            {key: x[: min(model.max_length, _LONGEST_ROW)] for key, x in row.items()}
            for row in rows
        ]
        rows = rows if theirs.pad_token else rows[:1]
        padded = theirs.pad(rows, padding=bool(theirs.pad_token), return_tensors="pt")
        batch = model.example_inputs(*padded["input_ids"].shape)
        batches.append(
            {key: padded.get(key, x * key.startswith("decoder")) for key, x in batch.items()}
        )
    return batches
