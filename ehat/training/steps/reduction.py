"""Sums a flat gradient over the ranks, a bucket at a time, while the backward pass goes on."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 25 << 20  # DDP's

Grads = dict[int, Tensor]  # by the parameters' numbers


class Reduction:
    """A bucketed all-reduce, like DDP's. Every rank sends every bucket, the last first, whatever
    its subnet and its tier. `lengths` are those of the parameters' pieces of the buffer."""

    def __init__(self, buffer: Tensor, lengths: Sequence[int]) -> None:
        sizes, self._bucket_of = [0], list[int]()
        for length in lengths:
            if sizes[-1] * buffer.element_size() >= BUCKET_BYTES:
                sizes.append(0)
            sizes[-1] += length
            self._bucket_of.append(len(sizes) - 1)
        self._buckets, self._sent = buffer.split(sizes), list[dist.Work]()

    @contextmanager
    def overlapping(
        self, leaves: Sequence[Tensor], used: Collection[int], add: Callable[[Grads], None]
    ) -> Iterator[None]:
        """Sends buckets as an update's last backward pass reaches the `used` leaves. `add` puts
        their gradients into the buffer. The kernels have done so for those that arrive as None."""
        awaited, arrived = Counter(self._bucket_of[number] for number in used), Grads()

        def on_gradient(number: int, grad: Tensor | None) -> None:
            if grad is not None:
                arrived[number] = grad
            awaited[self._bucket_of[number]] -= 1
            while self._next >= 0 and not awaited[self._next]:
                add(arrived)
                arrived.clear()
                self._send()

        with ExitStack() as hooks:
            for number in used:
                hooks.enter_context(leaves[number].register_hook(partial(on_gradient, number)))
            yield

    def finish(self) -> None:
        """Sends what is left. A GPU's stream waits for the sums, but its host does not."""
        while self._next >= 0:
            self._send()
        for work in self._sent:
            work.wait()
        self._sent.clear()

    @property
    def _next(self) -> int:
        return len(self._buckets) - 1 - len(self._sent)

    def _send(self) -> None:
        self._sent.append(dist.all_reduce(self._buckets[self._next], async_op=True))
