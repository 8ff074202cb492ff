"""Questions, from SQuAD's JSON files, from the hub or from a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .table import read_table
from .task import hub_split
from .text_files import open_text

HUB_PATHS = {"squad": "rajpurkar/squad", "squad_v2": "rajpurkar/squad_v2"}
_NEARBY = 64  # characters


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[tuple[int, str]]  # where each starts, and its text


def from_hub(task: str, split: str) -> list[Question]:
    return [
        Question(
            row["id"],
            row["question"],
            row["context"],
            list(zip(row["answers"]["answer_start"], row["answers"]["text"], strict=True)),
        )
        for row in hub_split(HUB_PATHS[task], None, split)
    ]


def from_table(path: Path) -> list[Question]:
    rows = enumerate(read_table(path, [["question"], ["context"]]), 1)
    return [Question(str(number), row.values[0], row.values[1], []) for number, row in rows]


def from_json(path: Path, with_answers: bool = True) -> list[Question]:
    """An answer's start is not checked here, since only training depends on it."""
    with open_text(path) as file:
        text = file.read()
    try:
        questions = list(_questions(json.loads(text), path, with_answers))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not questions:
        raise InputError(f"{path} has 0 questions, and needs at least 1")
    return questions


def _questions(content: Any, path: Path, with_answers: bool) -> Iterator[Question]:
    for number, article in enumerate(_get(content, "data", list, str(path)), 1):
        where = f"{path}, article {number}"
        for paragraph in _get(article, "paragraphs", list, where):
            context = _get(paragraph, "context", str, where)
            for entry in _get(paragraph, "qas", list, where):
                text, name = _get(entry, "question", str, where), str(entry.get("id", ""))
                place = f"{where}, question {name or text!r}"
                has_answers = with_answers and "answers" in entry and not entry.get("is_impossible")
                given = _get(entry, "answers", list, place) if has_answers else []
                texts = [_get(one, "text", str, place) for one in given]
                starts = (str(one.get("answer_start")).removesuffix(".0") for one in given)
                places = [
                    int(start) if re.fullmatch(r"\d{1,12}", start) else -1 for start in starts
                ]
                yield Question(name, text, context, list(zip(places, texts, strict=True)))


def located(question: Question) -> tuple[int, str] | None:
    """The first answer whose text is at its start, or else the first that is found nearby."""
    answers, context = [one for one in question.answers if one[1].strip()], question.context
    for start, text in answers:
        if start >= 0 and context.startswith(text, start):
            return start, text
    for start, text in ((start, text.strip()) for start, text in answers):
        nearby = range(max(start - _NEARBY, 0), start + _NEARBY + 1)
        if found := [(abs(at - start), at) for at in nearby if context.startswith(text, at)]:
            return min(found)[1], text
    return None


def _get(entry: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
        raise InputError(f"{where}: SQuAD's format needs {key!r} here, as {kind.__name__}")
    return entry[key]
