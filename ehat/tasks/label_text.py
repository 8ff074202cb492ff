"""Labels as people write them."""

import math
import re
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
    """Spreadsheets and data frames write the class 1 as 1.0, and True as TRUE."""
    if whole := _WHOLE.fullmatch(text):
        return whole[1] or whole[2]
    return text.lower() if text.lower() in ("true", "false") else text


def parse_value(
    text: str, where: str, least: float = -math.inf, most: float = math.inf, what: str = "the label"
) -> float:
    """A decimal comma is accepted, unless it could as well separate thousands."""
    if not is_number(text):
        raise InputError(f"{where}: {what} {text[:60]!r} is not a number")
    if _THOUSANDS.fullmatch(text) and most >= 1000:
        raise InputError(f"{where}: the comma in {what} {text!r} is ambiguous; use a point")
    value, least, most = float(text.replace(",", ".")), max(least, -_LARGEST), min(most, _LARGEST)
    if not least <= value <= most:
        raise InputError(f"{where}: {what} {text[:60]} is outside {least:g} to {most:g}")
    return value


class Classes:
    """Finds a class by its name, in any case, or where `numbered` by its number too."""

    def __init__(self, names: Sequence[str], numbered: bool) -> None:
        self._names = list(names)
        self._numbers = {str(number): number for number in range(len(names) * numbered)}
        self._numbers |= {name.casefold(): number for number, name in enumerate(names)}

    def parse(self, text: str, where: str) -> int:
        number = self._numbers.get(class_name(text).casefold())
        if number is None:
            known = list(self._numbers if len(self._numbers) > len(self._names) else self._names)
            raise InputError(f"{where}: the label {text[:60]!r} is not one of {known[:20]}")
        return number
