"""The two steps that say most: a small one, where the host sets the pace, and a large one."""

from functools import partial

from .steps import BF16, bert, compare_times


def cases(once):
    return {
        "BERT-base, 1,700 tokens, random subnets": partial(
            compare_times, partial(bert, BF16, "ehat"), once
        ),
        "BERT-base, 32 × 384": partial(compare_times, partial(bert, BF16, "full", 384), once),
    }
