"""Keeps the memory of large CPU outputs for the next step.

The C library hands a step's activations and gradients back to the system, which then has to clear
each page again. That takes a sixth of a bf16 training step.
"""

import mmap
import threading
import weakref
from bisect import bisect
from collections import deque
from contextlib import suppress

_ALIGNMENT = 64


class Pool:
    """One stretch of addresses. The lowest gap that fits is used, so few pages are ever touched."""

    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only a hint, and only on Linux
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory, self._lock = memoryview(pages), threading.Lock()
        self._gaps = [(0, size)]  # (start, end), in order
        # A block can die in any thread, or in this one's garbage collection, so it only queues up.
        self._returned = deque[tuple[int, int]]()

    def take(self, size: int) -> memoryview | None:
        """A block, which returns by itself once nothing refers to it. None if there is no room."""
        rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            while self._returned:
                self._merge(*self._returned.pop())
            for place, (start, end) in enumerate(self._gaps):
                if end - start >= rounded:
                    self._gaps[place : place + 1] = [(start + rounded, end)] * (
                        end - start > rounded
                    )
                    break
            else:
                return None
        block = self._memory[start : start + size]
        weakref.finalize(block, self._returned.append, (start, start + rounded)).atexit = False
        return block

    def _merge(self, start: int, end: int) -> None:
        gaps = self._gaps
        place = bisect(gaps, (start, end))
        if place < len(gaps) and gaps[place][0] == end:
            _, end = gaps.pop(place)
        if place > 0 and gaps[place - 1][1] == start:
            start, _ = gaps.pop(place := place - 1)
        gaps.insert(place, (start, end))
