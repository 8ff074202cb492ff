"""Turns Ctrl-C and SIGTERM into a request, so that the loop can save before it ends."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NOTICE = b"\nSaving after this step. Press Ctrl-C again to stop at once.\n"


@contextmanager
def stop_requests(may_insist: bool) -> Iterator[threading.Event]:
    """Yields an event that the signals set. With `may_insist`, a second Ctrl-C interrupts. Ranks
    must not, since a launcher passes on a Ctrl-C that they have already had from the terminal."""
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if may_insist and requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        if may_insist:
            os.write(2, _NOTICE)  # unlike print, safe in the middle of another write
        requested.set()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
