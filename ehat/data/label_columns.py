"""Finds the classes of a label column, and says where it is not plain."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..errors import InputError, notify
from ..limits import MAX_CLASSES
from .label_text import class_key, class_name, has_fraction, is_mark, is_number

_MANY_NUMBERS = 20
_WAYS_ON = "pass --skip_labels to leave its rows out, or list the classes with --labels"


def find_classes(labels: Iterable[tuple[str, str]], may_be_values: bool) -> list[str]:
    """The sorted classes among labels with their places, or none for a column of values."""
    counts, spellings = Counter[str](), dict[str, str]()
    labels = list(labels)
    if may_be_values and any(has_fraction(label) for _, label in labels):
        _check_are_no_lists(labels)
        return []
    for where, label in labels:
        if not (name := class_name(label)):
            raise InputError(f"{where}: the label is empty; --skip_labels '' leaves such rows out")
        if (first := spellings.setdefault(class_key(name), name)) != name:
            aspect = "case" if first.casefold() == name.casefold() else "spelling"
            raise InputError(
                f"{where}: the label {name!r} differs from {first!r} only in {aspect}. If they are "
                f"one class, list the classes with --labels"
            )
        counts[name] += 1
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"{where}: there are over {MAX_CLASSES} classes. Check --label_column, or pass "
                f"--problem_type regression"
            )
    has_plus = any(name.startswith("+") for name in counts)  # beside which a dash is a minus
    marks = [name for name in counts if is_mark(name) and (name[-1].isalpha() or not has_plus)]
    if len(counts) - len(marks) >= 2:
        counts = Counter({name: count for name, count in counts.items() if name not in marks})
    check_enough(names := list(counts))
    for warning in _class_warnings(counts):
        notify(f"warning: {warning}")
    if all(map(is_number, names)):
        return sorted(names, key=lambda name: float(name.replace(",", ".")))
    return sorted(names)


def check_enough(names: list[str]) -> None:
    if len(names) < 2:
        why = f"the only label is {names[0]!r}" if names else "no row is left"
        raise InputError(f"classification needs 2 classes, but {why}")


def _check_are_no_lists(labels: Sequence[tuple[str, str]]) -> None:
    """Refuses labels like 2,7 that may be a decimal or two classes. A point, a sign, 2,05 or 3,3
    shows that they are decimals, and so do fractions that are no label's beginning."""
    numbers = {label: where for where, label in reversed(labels) if is_number(label)}
    cells = [label.split(",") for label in numbers]
    items = [item for cell in cells for item in cell]
    if not all(re.fullmatch(r"0|[1-9]\d*", item) for item in items):
        return
    pairs, firsts = [cell for cell in cells if len(cell) == 2], {cell[0] for cell in cells}
    has_repeats = any(first == second for first, second in pairs)
    if not has_repeats and sum(second in firsts for _, second in pairs) > len(pairs) / 2:
        label = ",".join(pairs[-1])
        raise InputError(
            f"{numbers[label]}: the label {label!r} may be a decimal or a list of classes. Pass "
            f"--problem_type regression for the first, or --task multilabel for the second"
        )


def _class_warnings(counts: Counter[str]) -> Iterator[str]:
    numbers, rows = [name for name in counts if is_number(name)], counts.total()
    words = [name for name in counts if not is_number(name)]
    if negative := [name for name in numbers if name.startswith("-")]:
        odd = negative if len(negative) == 1 and "0" in counts else []
    else:
        odd = words if len(words) == 1 and len(numbers) > 1 else []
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
            common = [word for word in words if counts[word] >= 20 * counts[name]]
            for like in difflib.get_close_matches(name, common, n=1, cutoff=0.85):
                yield f"the rare label {name!r} may be {like!r} misspelt; correct it, or {_WAYS_ON}"
