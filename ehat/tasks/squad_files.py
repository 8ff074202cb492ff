"""Questions, from SQuAD's JSON files, from the hub or from a table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .table import read_table
from .task import hub_split
from .text_files import open_text

HUB_PATHS = {"squad": "rajpurkar/squad", "squad_v2": "rajpurkar/squad_v2"}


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


def from_json(path: Path) -> list[Question]:
    with open_text(path) as file:
        text = file.read()
    try:
        questions = list(_questions(json.loads(text), path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not questions:
        raise InputError(f"{path} has 0 questions, and needs at least 1")
    return questions


def _questions(content: Any, path: Path) -> Iterator[Question]:
    for number, article in enumerate(_get(content, "data", list, str(path)), 1):
        where = f"{path}, article {number}"
        for paragraph in _get(article, "paragraphs", list, where):
            context = _get(paragraph, "context", str, where)
            for entry in _get(paragraph, "qas", list, where):
                text, name = _get(entry, "question", str, where), str(entry.get("id", ""))
                place = f"{where}, question {name or text!r}"
                given = _get(entry, "answers", list, place) if "answers" in entry else []
                answers = [
                    (_get(one, "answer_start", int, place), _get(one, "text", str, place))
                    for one in ([] if entry.get("is_impossible") else given)
                ]
                for start, answer in answers:
                    if start < 0 or not answer.strip() or not context.startswith(answer, start):
                        raise InputError(
                            f"{place}: the answer {answer[:60]!r} is not at character {start} of "
                            f"its context"
                        )
                yield Question(name, text, context, answers)


def _get(entry: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
        raise InputError(f"{where}: SQuAD's format needs {key!r} here, as {kind.__name__}")
    return entry[key]
