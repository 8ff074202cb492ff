"""Conversations as OpenAI, ShareGPT and Alpaca store them. Each field is followed, known to be
harmless, or refused."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...types import Record
from .records import first_record, is_blank, read_records

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_LISTS = ("messages", "conversations")
_ALPACA = ("instruction", "input", "output", "history")
_FOR_THE_TEMPLATE = ("tools", "documents", "chat_template_kwargs")
_BESIDE = ("system", *_FOR_THE_TEMPLATE)
_NOTES = re.compile(
    r"(.*_)?(id|idx|index|uuid|hash|source|category|topic|task|type|tags|lang|language|score|model)"
    r"|dataset|split|license|meta|metadata|url|title|timestamp|date|.*_at"
    r"|text|prompt|parallel_tool_calls"
)
_EMPTY: tuple[object, ...] = "", [], {}
_TOOL_FIELDS, _REASONING_FIELDS = ("tool_calls", "tool_call_id"), ("reasoning_content", "thinking")
_MESSAGE_FIELDS = ("role", "content", "weight", "name", *_TOOL_FIELDS, *_REASONING_FIELDS)


class Conversation(NamedTuple):
    messages: list[Record]
    answers: list[int]  # the places of those to learn
    options: Record  # of `apply_chat_template`


def holds_conversations(path: Path, columns: Collection[str] = ()) -> bool:
    """Whether its first record is a conversation, in the `columns` if any are named."""
    first = first_record(path)
    fields = {key for key in first if not columns or key in columns}
    has_list = any(isinstance(first[key], list) for key in fields.intersection(_LISTS))
    return has_list or fields >= {"instruction", "output"}


def read_conversations(
    path: Path, columns: Collection[str] = ()
) -> Iterator[tuple[str, Conversation]]:
    """Each conversation with its place. If there are `columns`, only those fields are read."""
    for where, record in read_records(path):
        if is_blank(record):
            continue
        fields = {k: x for k, x in _filled(record).items() if not columns or k in columns}
        try:
            yield where, _conversation(fields)
        except InputError as error:
            raise InputError(f"{where} {error}") from None


def _conversation(record: Record) -> Conversation:
    listed = next((key for key in _LISTS if key in record), None)
    if listed is None and "instruction" not in record:
        raise InputError('needs "messages": a list of objects with a role and a content')
    followed = *([listed] if listed else _ALPACA), *_BESIDE
    for key in record:
        if record[key] not in _EMPTY and key not in followed and not _NOTES.fullmatch(key):
            wanted = " ".join(name for name in record if name in followed)
            raise InputError(
                f"has the field {key!r}, which eHAT does not know; to leave it out, name the "
                f"others: --text_columns {wanted}"
            )
    stored = record[listed] if listed else _from_alpaca(record)
    if not isinstance(stored, list) or not all(isinstance(turn, dict) for turn in stored):
        raise InputError(f"needs {listed!r} as a list of objects with a role and a content")
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    messages = [_message(_from_sharegpt(_filled(turn))) for turn in [*system, *stored]]
    weights = [message.pop("weight", 1) for message in messages]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise InputError(f"has the weight {odd[0]!r}, but a message's is 0 or 1")
    answers = [n for n, x in enumerate(messages) if x["role"] == "assistant" and weights[n]]
    if not answers:
        raise InputError("has no message of the assistant's to learn")
    options = {key: _parsed(record[key], key) for key in _FOR_THE_TEMPLATE if record.get(key)}
    if not isinstance(keywords := options.pop("chat_template_kwargs", {}), dict):
        raise InputError("needs chat_template_kwargs as an object")
    return Conversation(messages, answers, options | keywords)


def _from_alpaca(record: Record) -> list[Record]:
    asked = [record[key] for key in ("instruction", "input") if record.get(key)]
    history = record.get("history") or []
    has_pairs = isinstance(history, list) and all(map(_is_pair, history))
    if not has_pairs or not all(isinstance(part, str) for part in asked):
        raise InputError("needs its instruction and input as texts, and any history as pairs")
    return [
        {"role": role, "content": text}
        for pair in [*history, ("\n\n".join(asked), record.get("output"))]
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair(turn: object) -> bool:
    return isinstance(turn, Sequence) and not isinstance(turn, str) and len(turn) == 2


def _from_sharegpt(turn: Record) -> Record:
    if "from" not in turn:
        return turn
    speaker, value = str(turn.pop("from")), turn.pop("value", None)
    if speaker != "function_call":
        return turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    calls = _parsed(value, "a function_call")
    return turn | {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _message(turn: Record) -> Record:
    if turn.get("role") not in _ROLES:
        raise InputError(f"has the role {turn.get('role')!r}, not one of {_ROLES}")
    for key, value in turn.items():
        if key not in _MESSAGE_FIELDS and value not in _EMPTY:
            raise InputError(f"has a message with the field {key!r}, which eHAT does not know")
    if calls := turn.pop("tool_calls", None):
        turn = {"content": ""} | turn | {"tool_calls": [*map(_call, _parsed(calls, "tool_calls"))]}
    parts = turn.get("content")
    if isinstance(parts, list) and all(map(_is_text_part, parts)):
        turn["content"] = "\n".join(part["text"] for part in parts)
    if not isinstance(turn.get("content"), str):
        raise InputError("has a message whose content is no text")
    return turn


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _call(call: object) -> Record:
    """A tool call for transformers' templates, with an object where OpenAI has JSON in a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or "name" not in function:
        raise InputError("has a call of a tool without a name")
    arguments = _parsed(function.get("arguments") or {}, "a call's arguments")
    outer = call if "function" in call else {"type": "function"}
    return outer | {"function": function | {"arguments": arguments}}


def _parsed(value: object, what: str) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list | dict):
        raise InputError(f"needs {what} in JSON")
    return parsed


def _filled(record: Record) -> Record:
    """The fields that are not null, since `datasets` gives each record the fields of all."""
    return {key: value for key, value in record.items() if value is not None}
