"""Checks and masks for the heads' labels."""

import torch
from torch import Tensor

from ehat_kernels import Size

from ..errors import InputError
from .sizes import SizeLike

IGNORED_LABEL = -100


def check_range(what: str, values: Tensor, limit: int) -> None:
    wrong = values[(values < 0) | (values >= limit)]
    if len(wrong):
        raise InputError(f"the {what} {wrong[0]:.0f} is outside the model's 0 to {limit - 1}")


def as_classes(labels: Tensor, classes: int) -> Tensor:
    if len(fractions := labels[labels != labels.round()]):
        raise InputError(f"the label {fractions[0]} is not a class number")
    check_range("label", labels, classes)
    return labels.long()


def as_token_labels(labels: Tensor, words: int) -> dict[str, Tensor]:
    as_classes(labels[labels != IGNORED_LABEL], words)
    return {"labels": labels.long()}


def as_values(labels: Tensor) -> Tensor:
    values = labels.float()
    if len(wrong := labels[~values.isfinite()]):
        raise InputError(f"the label {wrong[0]} is not a finite 32-bit number")
    return values


def sequences_in_use(batch: Tensor, num_examples: SizeLike | None) -> Tensor | None:
    """A graph's batch has a fixed size, of which only the first `num_examples` are real."""
    if num_examples is None:
        return None
    count = num_examples.value if isinstance(num_examples, Size) else num_examples
    return torch.arange(len(batch), device=batch.device) < count


def precise(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
