"""Conversations in JSON lines, through the model's chat template, with the answers as labels."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
from jinja2 import TemplateError

from ..errors import InputError, notify
from ..models.labels import IGNORED_LABEL
from ..types import Example, Record, Tokenizer
from .table import JSON_SUFFIXES
from .text_files import json_objects, open_text
from .tokenising import bounded_for

_ROLES = ("system", "user", "assistant", "tool")
_MARK = "\ue000answer\ue000"  # from Unicode's private area


def holds_conversations(path: Path) -> bool:
    if path.suffix.lower() not in JSON_SUFFIXES:
        return False
    with open_text(path) as file:
        start = file.read(2**16).lower()
    return any(f'"{key}"' in start for key in ("messages", "conversations", "role"))


def rendered(tokenizer: Tokenizer, messages: Sequence[Record], to_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{tokenizer.name_or_path} has no chat template; take an instruction-tuned model, or "
            f"its tokenizer as --tokenizer_name"
        )
    text = tokenizer.apply_chat_template(
        [*messages], add_generation_prompt=to_answer, tokenize=False
    )
    return str(text)


def encode_questions(lines: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each line is a user's first message. The template has the special tokens."""
    parts = (bounded_for(tokenizer, line, tokenizer.model_max_length) for line in lines)
    texts = [rendered(tokenizer, [{"role": "user", "content": part}], True) for part in parts]
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def read_conversations(path: Path, tokenizer: Tokenizer, length: int) -> list[Example]:
    examples: list[Example] = []
    total = cut = 0
    for where, record in json_objects(path):
        messages = _checked(record.get("messages"), where)
        try:
            text = rendered(tokenizer, messages)
            spans = [*_answers(tokenizer, messages, text)]
        except (TemplateError, ValueError) as error:
            raise InputError(f"{where}: {error}") from None
        text = bounded_for(tokenizer, text, length)
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(encoded["input_ids"][:length], np.int32)
        ends = np.array([end for _, end in encoded["offset_mapping"][:length]])
        counts = np.any([(start < ends) & (ends <= end) for start, end in spans], axis=0)
        total, cut = total + 1, cut + (len(encoded["input_ids"]) > length)
        if counts[1:].any():
            examples.append({"input_ids": ids, "labels": np.where(counts, ids, IGNORED_LABEL)})
    if not examples:
        raise InputError(
            f"no answer of {path} begins within {length} tokens; raise --max_seq_length"
        )
    if cut or len(examples) < total:
        notify(
            f"{cut} of the {total} conversations of {path} are cut at {length} tokens, and "
            f"{total - len(examples)} have no answer within those and are left out"
        )
    return examples


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The special token that follows an answer."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
    closing = rendered(tokenizer, turns).rpartition(_MARK)[2]
    ids = tokenizer(closing, add_special_tokens=False)["input_ids"]
    return next((one for one in ids if one in tokenizer.added_tokens_decoder), None)


def _answers(tokenizer: Tokenizer, messages: list[Record], text: str) -> Iterator[tuple[int, int]]:
    """Where each lies in the text, with the tokens that end its turn. A mark in its place shows
    that, since some templates write a turn otherwise once another follows."""
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        so_far = [*messages[:number], message | {"content": _MARK}]
        before, found, after = rendered(tokenizer, so_far + messages[number + 1 :]).partition(_MARK)
        rest = after[_shared(after, rendered(tokenizer, so_far).partition(_MARK)[2]) :]
        if not found or not text.endswith(rest):
            raise InputError(f"the chat template hides where the answer in message {number + 1} is")
        prompt = rendered(tokenizer, messages[:number], True) if number else before
        yield (
            len(prompt) if text.startswith(prompt) else _shared(before, text),
            len(text) - len(rest),
        )


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _checked(messages: object, where: str) -> list[Record]:
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise InputError(f'{where} needs "messages": a list of objects with a role and a content')
    for one in messages:
        if one.get("role") not in _ROLES:
            raise InputError(f"{where} has the role {one.get('role')!r}, not one of {_ROLES}")
        if not isinstance(one.get("content"), str) and not one.get("tool_calls"):
            raise InputError(f"{where} has a message whose content is no text")
    if not any(one["role"] == "assistant" for one in messages):
        raise InputError(f"{where} has no message of the assistant's to learn")
    return messages
