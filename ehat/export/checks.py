"""Compares an export with the supernet that it was cut from."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..errors import InputError
from ..models.supernet import Supernet
from ..spaces import Architecture
from .entry_points import Call, Shapes, decoding

TOLERANCE = 1e-4  # of the largest logit, or absolute if that is under 1


def random_batch(model: Supernet, count: int, length: int) -> dict[str, Tensor]:
    """Without padding, or any other special token of the usual vocabularies."""
    config, generator = model.config, torch.Generator().manual_seed(0)

    def ids(least: int, limit: int) -> Tensor:
        drawn = torch.randint(min(least, limit - 1), limit, (count, length), generator=generator)
        return drawn.to(model.device)

    batch = {"input_ids": ids(4, getattr(config, "source_vocab_size", config.vocab_size))}
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if model.token_types > 1:
        batch["token_type_ids"] = ids(0, model.token_types)
    if model.token_labels == "target":
        batch["decoder_input_ids"] = ids(4, config.vocab_size)
    return batch


@torch.no_grad()
def largest_difference(
    supernet: Supernet, subnet: Architecture, calls: Mapping[str, Call], past: Shapes, runtime: str
) -> float:
    """Of the logits, over a padded batch and a single sequence. Raises if it is too large."""
    largest = 0.0
    for got, expected in _results(supernet, subnet, calls, past):
        difference = float((got - expected).abs().max())
        if not difference <= TOLERANCE * max(float(expected.abs().max()), 1):
            raise InputError(
                f"in {runtime}, the export's logits differ from the supernet's by "
                f"{difference:.2g}, so nothing was written"
            )
        largest = max(largest, difference)
    return largest


def _results(
    supernet: Supernet, subnet: Architecture, calls: Mapping[str, Call], past: Shapes
) -> Iterator[tuple[Tensor, Tensor]]:
    for count, length in (3, min(12, supernet.max_length)), (1, 3):
        batch = random_batch(supernet, count, length)
        batch["attention_mask"][1:, -2:] = 0
        expected = list(supernet(**batch, subnet=subnet, return_dict=True).values())
        is_per_token = expected[0].dim() == 3 or len(expected) == 2
        real = ... if "encoder" in calls or not is_per_token else batch["attention_mask"] != 0
        for got, own in zip(calls["model"](batch), expected, strict=True):
            yield got[real], own[real]
    if past:  # the last batch again, with its later tokens fed one by one
        tokens = batch.get("decoder_input_ids", batch["input_ids"][:, 1:])
        start = batch if "encoder" in calls else {name: x[:, :1] for name, x in batch.items()}
        *_, last = decoding(calls, past, start, tokens, 1, torch.float32)
        yield last["logits"], expected[0][:, -1]
