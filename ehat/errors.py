import os
import re
import sys

_LONGEST_MESSAGE, _LONGEST_WORD = 900, 240


class InputError(ValueError):
    """A file, a setting or an argument is wrong. The message says which, and why."""

    def __init__(self, message: object = "") -> None:
        super().__init__(shortened(str(message)))


class SubnetError(InputError):
    """A subnet or a search space is malformed, or does not fit its supernet."""


def shortened(message: str) -> str:
    """A message names its place first and its remedy last, so a long one loses its middle."""

    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]} ... {text[5 - most // 2 :]}"

    words = re.sub(r"\S+", lambda word: cut(word[0], _LONGEST_WORD), cut(message, 2**16))
    return cut(words, _LONGEST_MESSAGE)


def notify(message: str) -> None:
    """Tells a command's user of a doubt or a choice, once for all ranks."""
    if os.environ.get("RANK", "0") == "0":
        print(f"ehat: {shortened(message)}", file=sys.stderr, flush=True)
