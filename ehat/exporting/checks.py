"""Compares an export with the supernet that it was cut from."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers.models.auto import AutoTokenizer

from ..errors import InputError
from ..models.decoding.generation import Shapes
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..tasks.base.task import Task
from ..types import Batch, Tokenizer
from .entry_points import Call, decoding

TOLERANCE = 1e-4  # of the largest logit, or absolute if that is under 1
_LONGEST_ROW = 512  # that is run, since attention's memory may grow with its square
_TEXTS = ("a b", "  A naïve café\tcosts 3.50 €, a 東京 one\nmore. ", "a </s> [SEP] <|endoftext|> b")


def batches_from_text(
    supernet: Supernet, task: Task, tokenizer: Tokenizer, export: Path
) -> list[Batch]:
    """Made by the export's own tokenizer, which must give the ids that eHAT's commands do."""
    theirs = AutoTokenizer.from_pretrained(export, config=supernet.config)
    groups: list[list[Sequence[str]]] = [[[text] for text in _TEXTS]]
    room = task.max_length - theirs.num_special_tokens_to_add(pair=True)
    if cuts := not supernet.is_language_model:  # these tasks cut their texts, and take pairs
        long = "a b c d " * task.max_length
        groups[0].append([long])
        groups += [[_TEXTS[:2], (long, _TEXTS[2])]] if room >= 2 else []
    batches = []
    for texts in groups:
        rows = [theirs(*own, truncation=cuts, verbose=False) for own in texts]
        for own, row, ids in zip(texts, rows, task.encode_texts(texts, tokenizer), strict=True):
            if row["input_ids"] != ids:
                raise InputError(
                    f"the export's tokenizer gives other ids than eHAT for {own[0][:50]!r}, so "
                    f"nothing was written"
                )
        rows = [
            {key: x[: min(supernet.max_length, _LONGEST_ROW)] for key, x in row.items()}
            for row in rows
        ]
        rows = rows if theirs.pad_token else rows[:1]
        padded = theirs.pad(rows, padding=bool(theirs.pad_token), return_tensors="pt")
        batch = supernet.example_inputs(*padded["input_ids"].shape)
        batches.append(
            {key: padded.get(key, x * key.startswith("decoder")) for key, x in batch.items()}
        )
    return batches


@torch.no_grad()
def largest_difference(
    supernet: Supernet,
    subnet: Architecture,
    past: Shapes,
    batches: Sequence[Batch],
    calls: Mapping[str, Call],
    runtime: str,
    tolerance: float = TOLERANCE,
) -> float:
    """Of the logits, over the batches and a single sequence. Raises if it is too large."""
    largest = 0.0
    for got, expected in _results(supernet, subnet, calls, past, batches):
        difference = float((got - expected).abs().max())
        if not difference <= tolerance * max(float(expected.abs().max()), 1):
            raise InputError(
                f"in {runtime}, the export's logits differ from the supernet's by "
                f"{difference:.2g}, so nothing was written"
            )
        largest = max(largest, difference)
    return largest


def _results(
    supernet: Supernet,
    subnet: Architecture,
    calls: Mapping[str, Call],
    past: Shapes,
    batches: Sequence[Batch],
) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in *batches, supernet.example_inputs(1, 3):
        expected = list(
            supernet(**batch, subnet=subnet, **supernet.scoring_options(batch)).values()
        )
        is_per_token = expected[0].dim() == 3 or len(expected) == 2
        real = ... if "encoder" in calls or not is_per_token else batch["attention_mask"] != 0
        for got, own in zip(calls["model"](batch), expected, strict=True):
            yield got[real], own[real]
    if past:  # the last batch again, with its later tokens fed one by one
        tokens = batch.get("decoder_input_ids", batch["input_ids"][:, 1:])
        start = batch if "encoder" in calls else {name: x[:, :1] for name, x in batch.items()}
        *_, last = decoding(calls, past, start, tokens, 1, torch.float32)
        yield last["logits"], expected[0][:, -1]
