"""The two steps that say most: a small one, where the host sets the pace, and a large one."""

from functools import partial

from .steps import BF16, bert, side_by_side


def cases(once):
    steps = {
        "BERT-base, 1,700 tokens, random subnets": partial(bert, BF16, "ehat"),
        "BERT-base, 32 × 384": partial(bert, BF16, "full", 384),
    }
    return side_by_side(steps, once)
