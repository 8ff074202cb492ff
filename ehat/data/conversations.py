"""Conversations through the model's chat template, with the answers as labels."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
from jinja2 import TemplateError

from ..errors import InputError, notify
from ..models.labels import IGNORED_LABEL
from ..types import Record, Tokenizer
from .examples import Examples
from .readers.chat_records import Conversation, read_conversations
from .tokenising import bounded_for

_MARK = "\ue000answer\ue000"  # from Unicode's private area


def rendered(tokenizer: Tokenizer, messages: Sequence[Record], **options: object) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{tokenizer.name_or_path} has no chat template; take an instruction-tuned model, or "
            f"its tokenizer as --tokenizer_name"
        )
    return str(tokenizer.apply_chat_template([*messages], tokenize=False, **options))  # type: ignore[arg-type]


def encode_questions(lines: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each line's ids as a user's first message. The template has the special tokens."""
    parts = (bounded_for(tokenizer, line, tokenizer.model_max_length) for line in lines)
    asked = ([{"role": "user", "content": part}] for part in parts)
    texts = [rendered(tokenizer, messages, add_generation_prompt=True) for messages in asked]
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def encode_conversations(
    path: Path, tokenizer: Tokenizer, length: int, columns: Sequence[str] = ()
) -> Examples:
    examples = Examples()
    total = cut = 0
    for where, conversation in read_conversations(path, columns):
        try:
            text = rendered(tokenizer, conversation.messages, **conversation.options)
            spans = [*_answer_spans(tokenizer, conversation, text)]
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{where}: {error}") from None
        text = bounded_for(tokenizer, text, length)
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(encoded["input_ids"][:length], np.int32)
        ends = np.array([end for _, end in encoded["offset_mapping"][:length]])
        is_answer = np.any([(start < ends) & (ends <= end) for start, end in spans], axis=0)
        total, cut = total + 1, cut + (len(encoded["input_ids"]) > length)
        if is_answer[1:].any():
            examples.append({"input_ids": ids, "labels": np.where(is_answer, ids, IGNORED_LABEL)})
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
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
    closing = rendered(tokenizer, messages).rpartition(_MARK)[2]
    ids = tokenizer(closing, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in tokenizer.added_tokens_decoder), None)


def _answer_spans(
    tokenizer: Tokenizer, conversation: Conversation, text: str
) -> Iterator[tuple[int, int]]:
    """Where each answer lies in the text, with the tokens that end its turn. A mark in its place
    shows that, since some templates write a turn otherwise once another follows."""

    def render(messages: Sequence[Record], **more: object) -> str:
        return rendered(tokenizer, messages, **conversation.options | more)

    messages = conversation.messages
    for number in conversation.answers:
        earlier, later = messages[:number], messages[number + 1 :]
        for marked in _marked(messages[number]):
            before, mark, after = render([*earlier, marked, *later]).partition(_MARK)
            if mark:
                break
        rest = after[_shared(after, render([*earlier, marked]).partition(_MARK)[2]) :]
        if not mark or not text.endswith(rest):
            raise InputError(f"the chat template hides where the answer in message {number + 1} is")
        prompt = render(earlier, add_generation_prompt=True) if earlier else before
        yield (
            len(prompt) if text.startswith(prompt) else _shared(before, text),
            len(text) - len(rest),
        )


def _marked(message: Record) -> Iterator[Record]:
    """The message with a mark as its content, then in its tool call, which may replace that."""
    yield message | {"content": _MARK}
    if calls := message.get("tool_calls"):
        first = calls[0] | {"function": calls[0]["function"] | {"name": _MARK}}
        yield message | {"tool_calls": [first, *calls[1:]]}


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))
