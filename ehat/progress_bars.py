"""Progress bars, which become an occasional line where the output is a log."""

import io
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(io.TextIOBase):
    def write(self, text: str) -> int:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
        return len(text)


def bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    options |= {"desc": title, "leave": False}
    if not sys.stderr.isatty():
        options |= dict.fromkeys(("mininterval", "delay"), _SECONDS_BETWEEN_LINES)
        options |= {"file": _Lines(), "miniters": 0, "position": 0}
        options |= {"bar_format": "{desc}: {percentage:.0f}%, {remaining} left{postfix}"}
    return tqdm(items, **options)
