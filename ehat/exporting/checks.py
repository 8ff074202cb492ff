"""Compares an export with the supernet that it was cut from."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..errors import InputError
from ..models.decoding.generation import Shapes
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..types import Batch
from .calls import Calls
from .entry_points import decoding_steps
from .seq2seq_graphs import ENCODER, GraphDecoder

TOLERANCE = 1e-4  # of the largest logit, or absolute if that is under 1


@torch.no_grad()
def largest_difference(
    supernet: Supernet,
    subnet: Architecture,
    past: Shapes,
    batches: Sequence[Batch],
    calls: Calls,
    runtime: str,
    tolerance: float = TOLERANCE,
) -> float:
    """Compares the logits on the batches and a single sequence. Raises if they differ too much."""
    largest = 0.0
    for got, expected in _output_pairs(supernet, subnet, past, batches, calls):
        difference = float((got - expected).abs().max())
        if not difference <= tolerance * max(float(expected.abs().max()), 1):
            raise InputError(
                f"in {runtime}, the export's logits differ from the supernet's by "
                f"{difference:.2g}, so nothing was written"
            )
        largest = max(largest, difference)
    return largest


def _output_pairs(
    supernet: Supernet, subnet: Architecture, past: Shapes, batches: Sequence[Batch], calls: Calls
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each output of the export with the supernet's, without padding."""
    translates = supernet.is_encoder_decoder
    for batch in *batches, supernet.example_inputs(1, 3, subnet):
        expected = [*supernet(**batch, subnet=subnet, **supernet.scoring_options(batch)).values()]
        is_per_token = expected[0].dim() == 3 or len(expected) == 2
        real = supernet.input_format.token_mask(batch) if is_per_token and not translates else ...
        for got, wanted in zip(calls["model"](batch), expected, strict=True):
            yield got[real], wanted[real]
    # The last batch again, with its later tokens fed one by one.
    if ENCODER in calls:
        first, *later = batch["decoder_input_ids"].split(1, 1)
        decoder = GraphDecoder(calls, batch | {"decoder_input_ids": first})
        for place, token in enumerate(later, 1):
            yield decoder.step(token[0].tolist(), [0], [0]), expected[0][:, place]
    elif past:
        tokens = batch.get("decoder_input_ids", batch["input_ids"][:, 1:])
        start = batch if translates else {name: x[:, :1] for name, x in batch.items()}
        *_, last = decoding_steps(calls, past, start, tokens, beams=1, dtype=torch.float32)
        yield last["logits"], expected[0][:, -1]
