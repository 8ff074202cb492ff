import logging
import os
import re

_LONGEST_MESSAGE, _LONGEST_WORD = 900, 240


class InputError(ValueError):
    """A file, a setting or an argument is wrong. The message says which, and why."""

    def __init__(self, message: object = "") -> None:
        super().__init__(shortened(str(message)))


class SubnetError(InputError):
    """A subnet or a search space is malformed, or does not fit its supernet."""


def shortened(message: str) -> str:
    """Cuts the middle out of a long message, which names its place first and its remedy last."""

    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]} ... {text[5 - most // 2 :]}"

    words = re.sub(r"\S+", lambda word: cut(word[0], _LONGEST_WORD), cut(message, 2**16))
    return cut(words, _LONGEST_MESSAGE)


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def notify(message: str) -> None:
    """Logs a warning, or a choice that was made for the user, once for all ranks."""
    if is_main_rank():
        logging.getLogger("ehat").warning(shortened(message))


def say(text: str) -> None:
    """Prints progress or results, once for all ranks."""
    if is_main_rank():
        print(text, flush=True)
