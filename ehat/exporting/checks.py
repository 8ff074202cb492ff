"""Compares an export with the supernet that it was cut from."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import InputError
from ..models.decoding.generation import Shapes
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..types import Batch
from .entry_points import Call, decoding

TOLERANCE = 1e-4  # of the largest logit, or absolute if that is under 1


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
        real = (
            ...
            if "encoder" in calls or not is_per_token
            else supernet.input_format.token_mask(batch)
        )
        for got, own in zip(calls["model"](batch), expected, strict=True):
            yield got[real], own[real]
    if past:  # the last batch again, with its later tokens fed one by one
        tokens = batch.get("decoder_input_ids", batch["input_ids"][:, 1:])
        start = batch if "encoder" in calls else {name: x[:, :1] for name, x in batch.items()}
        *_, last = decoding(calls, past, start, tokens, 1, torch.float32)
        yield last["logits"], expected[0][:, -1]
