"""Decodes many prompts, in batches of like length."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from ...iteration import batched
from .generation import GenerateOutput


def generate_all(
    generate: Callable[..., GenerateOutput],
    prompts: Sequence[Sequence[int]],
    batch_size: int,
    device: torch.device,
) -> list[list[int]]:
    """The new tokens of each prompt's best result, in the prompts' order. An empty one has none."""
    results: list[list[int]] = [[] for _ in prompts]
    order = sorted((i for i, ids in enumerate(prompts) if ids), key=lambda i: len(prompts[i]))
    for numbers in batched(order, batch_size):
        rows = [torch.tensor(prompts[number]) for number in numbers]
        ids = pad_sequence(rows, batch_first=True).to(device)
        mask = pad_sequence([*map(torch.ones_like, rows)], batch_first=True).to(device)
        out = generate(ids, mask, return_dict_in_generate=True)
        new = out["sequences"][:, -out["token_scores"].size(1) :].tolist()
        for number, tokens, length in zip(numbers, new, out["lengths"].tolist(), strict=True):
            results[number] = tokens[:length]
    return results
