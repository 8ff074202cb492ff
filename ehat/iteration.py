"""Iteration that Python 3.11 lacks."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], length: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while run := list(islice(remaining, length)):
        yield run
