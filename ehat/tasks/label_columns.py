"""Finds the classes of a label column, and says where it is not plain."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator

from ..errors import InputError, notify
from ..limits import MAX_CLASSES
from .label_text import class_key, class_name, has_fraction, is_mark, is_number

_MANY_NUMBERS = 20
_WAYS_ON = "pass --skip_labels to leave its rows out, or list the classes with --labels"


def find_classes(labels: Iterable[tuple[str, str]], may_be_values: bool) -> list[str]:
    """From each label with its place. They are sorted, and empty for a column of values."""
    counts, spellings = Counter[str](), dict[str, str]()
    for where, label in labels:
        if may_be_values and has_fraction(label):
            return []
        if not (name := class_name(label)):
            raise InputError(f"{where}: the label is empty; --skip_labels '' leaves such rows out")
        if (first := spellings.setdefault(class_key(name), name)) != name:
            how = "case" if first.casefold() == name.casefold() else "spelling"
            raise InputError(
                f"{where}: the label {name!r} differs from {first!r} only in {how}. If they are "
                f"one class, list the classes with --labels"
            )
        counts[name] += 1
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"{where}: there are over {MAX_CLASSES} classes. Check --label_column, or pass "
                f"--problem_type regression"
            )
    marks = [name for name in counts if is_mark(name)]
    if len(counts) - len(marks) >= 2 and not any(name.startswith("+") for name in counts):
        counts = Counter({name: count for name, count in counts.items() if name not in marks})
    check_enough(names := list(counts))
    for doubt in _doubts(counts):
        notify(f"warning: {doubt}")
    if all(map(is_number, names)):
        return sorted(names, key=lambda name: float(name.replace(",", ".")))
    return sorted(names)


def check_enough(names: list[str]) -> None:
    if len(names) < 2:
        found = f"the only label is {names[0]!r}" if names else "no row is left"
        raise InputError(f"classification needs 2 classes, but {found}")


def _doubts(counts: Counter[str]) -> Iterator[str]:
    numbers, rows = [name for name in counts if is_number(name)], counts.total()
    words = [name for name in counts if not is_number(name)]
    if negative := [name for name in numbers if name.startswith("-")]:
        odd = negative if len(negative) == 1 and "0" in counts else []
    else:
        odd = words if len(words) == 1 and len(numbers) > 1 else []
    odd += [n for n in words if n.casefold() in ("n/a", "nan", "null", "#n/a") and n not in odd]
    for name in odd:
        yield f"{name!r} is taken for a class; if it means no label, {_WAYS_ON}"
    if not words and len(numbers) > _MANY_NUMBERS:
        yield (
            f"the {len(numbers)} whole numbers are taken for classes; if they are amounts, pass "
            f"--problem_type regression"
        )
    elif len(counts) > max(rows / 2, _MANY_NUMBERS):
        yield f"{rows} rows have {len(counts)} different labels; check --label_column"
    elif len(words) <= 100:
        for name in words:
            common = [other for other in words if counts[other] >= 20 * counts[name]]
            for like in difflib.get_close_matches(name, common, 1, 0.85):
                yield f"the rare label {name!r} may be {like!r} misspelt; correct it, or {_WAYS_ON}"
