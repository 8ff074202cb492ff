"""Runs work in a process that may crash or hang, and goes on after the step that did.

A faulty kernel poisons its CUDA context, so only a new process can try the next one.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

STEP_LIMIT_S = 30.0


class Outcome(NamedTuple):
    value: Any = None
    problem: str | None = None
    is_fault: bool = False  # a wrong result or a crash, not just a lack of room


class Journal:
    """Remembers each step's outcome, so that work which starts again passes over what is done."""

    def __init__(
        self, send: Callable[[tuple[str, object]], None], known: dict[Hashable, Outcome]
    ) -> None:
        self._send, self.known = send, known

    def report(self, result: object) -> None:
        self._send(("result", result))

    def once(self, key: Hashable, step: Callable[[], object], *, is_long: bool = False) -> Outcome:
        """A step that is not long counts as hung after `STEP_LIMIT_S`."""
        if key not in self.known:
            self._send(("started", (key, is_long)))
            self.known[key] = outcome = _attempt(step)
            self._send(("finished", (key, outcome)))
            if outcome.problem is not None and _is_poisoned():
                os._exit(1)
        return self.known[key]


Work = Callable[[Journal], None]


def _attempt(step: Callable[[], object]) -> Outcome:
    try:
        return Outcome(step())
    except (OutOfResources, torch.OutOfMemoryError):
        return Outcome(problem="it is too large for this card")
    except Exception as error:
        summary = " ".join(str(error).split())[-200:]
        return Outcome(problem=f"{type(error).__name__}: {summary}", is_fault=True)


def _is_poisoned() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _serve(
    work: Work, reader: Connection, writer: Connection, known: dict[Hashable, Outcome]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    reader.close()  # so that the next message ends it if the parent has been killed
    work(Journal(writer.send, known))
    writer.send(("done", None))


def supervise(work: Work, deadline: float) -> Iterator[Any]:
    """Yields what the work reports, some of it again after a crash. Raises `TimeoutError` at the
    deadline, which is by `time.monotonic`.

    The work is forked, which spares it the imports. So this process must not have started CUDA.
    """
    known: dict[Hashable, Outcome] = {}
    context = multiprocessing.get_context("fork")
    while True:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(work, reader, writer, known))
        process.start()
        writer.close()
        step, limit, steps_before = None, deadline, len(known)
        try:
            while reader.poll(max(limit - time.monotonic(), 0)):
                kind, content = reader.recv()
                if kind == "done":
                    return
                if kind == "result":
                    yield content
                elif kind == "started":
                    step, is_long = content
                    limit = deadline if is_long else min(deadline, time.monotonic() + STEP_LIMIT_S)
                else:
                    known[content[0]], step, limit = content[1], None, deadline
            if limit == deadline:
                raise TimeoutError
            problem = f"it hung for {STEP_LIMIT_S:.0f} s"
        except EOFError:
            process.join()
            problem = f"it ended the process with status {process.exitcode}"
        finally:
            process.kill()
            process.join()
            reader.close()
        if step is not None:
            known[step] = Outcome(problem=problem, is_fault=True)
        elif len(known) == steps_before:
            raise ChildProcessError(f"the tuner failed between its steps: {problem}")
