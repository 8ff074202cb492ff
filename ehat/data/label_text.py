"""Labels as people write them."""

import math
import re
import unicodedata
from collections.abc import Sequence

from ..errors import InputError

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0*", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_LARGEST = 1e18  # whose square still fits in 32-bit floats


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def has_fraction(text: str) -> bool:
    return is_number(text) and not float(text.replace(",", ".")).is_integer()


def class_name(text: str) -> str:
    """A label's class. Spreadsheets and data frames write 1 as 1.0, and True as TRUE."""
    if whole := _WHOLE.fullmatch(text):
        return whole[1] or whole[2]
    return text.lower() if text.lower() in ("true", "false") else text


def class_key(name: str) -> str:
    """What two spellings of one class share."""
    if re.fullmatch(r"[+-]?\d{1,18}", name := class_name(name), re.ASCII):
        return str(int(name))
    plain = unicodedata.normalize("NFC", name).casefold()
    return re.sub(r"(?<=[^\W\d_])(?:[\s_-]+(?=[^\W\d_])|\.$)", " ", plain).strip()


def is_mark(label: str) -> bool:
    """Whether it is how people and data sets write that a row has no label."""
    return bool(re.fullmatch(r"[-\u2013\u2014]+|\?+|#?n/a|nan|null|<na>", label, re.IGNORECASE))


def parse_value(
    text: str, where: str, least: float = -math.inf, most: float = math.inf, what: str = "the label"
) -> float:
    """A cell's number. A decimal comma is accepted, unless it could as well separate thousands."""
    if not is_number(text):
        raise InputError(f"{where}: {what} {text[:60]!r} is not a number")
    if _THOUSANDS.fullmatch(text) and most >= 1000:
        raise InputError(f"{where}: the comma in {what} {text!r} is ambiguous; use a point")
    value, least, most = float(text.replace(",", ".")), max(least, -_LARGEST), min(most, _LARGEST)
    if not least <= value <= most:
        raise InputError(f"{where}: {what} {text[:60]} is outside {least:g} to {most:g}")
    return value


class Classes:
    """Finds a class by its name, however spelt, or where `numbered` by its number too."""

    def __init__(self, names: Sequence[str], numbered: bool, advice: str = "") -> None:
        self._numbers = {str(number): number for number in range(len(names))} if numbered else {}
        self._known, self._advice = [*self._numbers, *names][:20], advice
        self._numbers |= {class_key(name): number for number, name in enumerate(names)}
        self._numbers |= {name: number for number, name in enumerate(names)}

    def find(self, text: str) -> int | None:
        return self._numbers.get(text if text in self._numbers else class_key(text))

    def parse(self, text: str, where: str) -> int:
        if (number := self.find(text)) is None:
            message = f"the label {text[:60]!r} is not one of {self._known}{self._advice}"
            raise InputError(f"{where}: {message}")
        return number
