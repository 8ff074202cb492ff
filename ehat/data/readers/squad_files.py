"""Questions, from SQuAD's JSON files, from the hub or from a table."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...errors import InputError
from ...types import Record
from ..data_file import data_file
from .hub import hub_split
from .records import first_record, is_blank, read_json, read_records
from .table import read_table

HUB_PATHS = {"squad": "rajpurkar/squad", "squad_v2": "rajpurkar/squad_v2"}
_NEARBY = 64  # characters
_Value = TypeVar("_Value")


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[tuple[int, str]]  # where each starts, and its text


def from_hub(task: str, split: str) -> list[Question]:
    return [_from_record(row, task) for row in hub_split(HUB_PATHS[task], subset=None, split=split)]


def has_answers(path: Path) -> bool:
    """Whether it is SQuAD's JSON, or has records as `datasets` writes SQuAD's."""
    fields = {"question", "context", "answers"}
    return data_file(path).format == "squad" or first_record(path).keys() >= fields


def read_questions(path: Path, with_answers: bool = True) -> list[Question]:
    """A file's questions. An answer's start is not checked, since only training depends on it."""
    if data_file(path).format == "squad":
        questions = list(_from_articles(read_json(path), path, with_answers))
    elif has_answers(path):
        rows = ((where, row) for where, row in read_records(path) if not is_blank(row))
        questions = [
            _from_record({"id": number} | row, where, with_answers)
            for number, (where, row) in enumerate(rows, 1)
        ]
    elif with_answers:
        raise InputError(
            f"{path} must be SQuAD's JSON, or JSON or Parquet with question, context and answers"
        )
    else:
        cells = enumerate(read_table(path, [["question"], ["context"]]), 1)
        questions = [Question(str(n), row.values[0], row.values[1], []) for n, row in cells]
    if not questions:
        raise InputError(f"{path} has 0 questions, and needs at least 1")
    return questions


def _from_record(row: Record, where: str, with_answers: bool = True) -> Question:
    text, context = (_get(row, key, str, where) for key in ("question", "context"))
    answers = row.get("answers") if with_answers else None
    if isinstance(answers, dict):
        texts = _get(answers, "text", list, where)
        starts = zip_longest(texts, (answers.get("answer_start") or [])[: len(texts)])
        answers = [{"text": answer, "answer_start": start} for answer, start in starts]
    elif answers:
        answers = _get(row, "answers", list, where)
    return Question(str(row["id"]), text, context, _answers(answers or [], where))


def _from_articles(content: object, path: Path, with_answers: bool) -> Iterator[Question]:
    for number, article in enumerate(_get(content, "data", list, str(path)), 1):
        where = f"{path}, article {number}"
        for paragraph in _get(article, "paragraphs", list, where):
            context = _get(paragraph, "context", str, where)
            for entry in _get(paragraph, "qas", list, where):
                text, name = _get(entry, "question", str, where), str(entry.get("id", ""))
                place = f"{where}, question {name or text!r}"
                is_answered = with_answers and "answers" in entry and not entry.get("is_impossible")
                answers = _get(entry, "answers", list, place) if is_answered else []
                yield Question(name, text, context, _answers(answers, place))


def _answers(answers: list[Record], where: str) -> list[tuple[int, str]]:
    texts = [_get(answer, "text", str, where) for answer in answers]
    starts = (str(answer.get("answer_start")).removesuffix(".0") for answer in answers)
    places = [int(start) if re.fullmatch(r"\d{1,12}", start) else -1 for start in starts]
    return list(zip(places, texts, strict=True))


def located(question: Question) -> tuple[int, str] | None:
    """The first answer whose text is at its start, or else the first that is found nearby."""
    answers = [(start, text) for start, text in question.answers if text.strip()]
    for start, text in answers:
        if start >= 0 and question.context.startswith(text, start):
            return start, text
    for start, text in ((start, text.strip()) for start, text in answers):
        nearby = range(max(start - _NEARBY, 0), start + _NEARBY + 1)
        if places := [at for at in nearby if question.context.startswith(text, at)]:
            return min(places, key=lambda at: abs(at - start)), text
    return None


def _get(entry: object, key: str, kind: type[_Value], where: str) -> _Value:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
        raise InputError(f"{where}: SQuAD's format needs {key!r} here, as {kind.__name__}")
    return entry[key]
