"""What the ranks of a run tell each other on the host, without waiting for their devices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import InputError

Result = TypeVar("Result")


class Ranks:
    """This process's place among those of a run, and the collective calls that all must make."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self.is_main = rank, world_size, rank == 0
        needs_group = world_size > 1 and dist.get_backend() != "gloo"
        self._group = dist.new_group(backend="gloo") if needs_group else None

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if self.world_size == 1:
            return list(numbers)
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def gather(self, items: list[Result]) -> list[Result]:
        if self.world_size == 1:
            return items
        lists: list[list[Result]] = [[] for _ in range(self.world_size)]
        dist.all_gather_object(lists, items, group=self._group)
        return [item for of_rank in lists for item in of_rank]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Only the main rank does the work. All wait for it, and get its result or its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
