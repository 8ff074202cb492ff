"""What the tasks ask of a tokenizer, beside its ids."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tokenizers.processors import TemplateProcessing

from ..errors import InputError
from ..models.checkpoints.tokenizer_files import tokens_around
from ..types import Tokenizer

_CHARACTERS_PER_TOKEN, _SHORT_TEXT = 16, 2**14


def add_end_tokens(tokenizer: Tokenizer) -> None:
    """Makes a GPT's tokenizer, which adds nothing between or after texts, end each with a token.
    That token's row has seen all that precedes it."""
    if not tokenizer.num_special_tokens_to_add(pair=True) and tokenizer.eos_token:
        if not tokenizer.is_fast:
            raise InputError(f"{type(tokenizer).__name__} cannot be made to end each text")
        tokenizer.backend_tokenizer.post_processor = _ending(tokenizer)


def remove_end_tokens(tokenizer: Tokenizer, of_any_kind: bool = False) -> None:
    """Stops it from ending a text, as a prompt must not end. A token that opens it stays."""
    if not (adds_end_tokens(tokenizer) or (of_any_kind and tokenizer.is_fast)):
        return
    opening, closing = tokens_around(tokenizer)
    if closing:
        tokens = [*map(tokenizer.convert_ids_to_tokens, opening)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=[*tokens, "$A"],
            pair=[*tokens, "$A", "$B:1"],
            special_tokens=[*zip(tokens, opening, strict=True)],
        )


def adds_end_tokens(tokenizer: Tokenizer) -> bool:
    processor = tokenizer.is_fast and tokenizer.backend_tokenizer.post_processor
    if not processor or not tokenizer.eos_token:
        return False
    return json.loads(processor.__getstate__()) == json.loads(_ending(tokenizer).__getstate__())


def _ending(tokenizer: Tokenizer) -> TemplateProcessing:
    end = tokenizer.eos_token
    return TemplateProcessing(
        single=["$A", end],
        pair=["$A", end, "$B", end],
        special_tokens=[(end, tokenizer.eos_token_id)],
    )


def bounded(
    text: str, tokens: int, tokenise: Callable[[str], Sequence[int]], from_end: bool = False
) -> str:
    """The text, or a part with far more than `tokens` tokens. Tokenising takes 150 bytes of memory
    for each byte, however few tokens are kept."""
    size = _SHORT_TEXT + _CHARACTERS_PER_TOKEN * tokens
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if len(tokenise(part)) > 2 * tokens + 100:
            return part
        size *= 4
    return text


def bounded_for(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    def tokenise(part: str) -> Sequence[int]:
        return tokenizer(part, verbose=False)["input_ids"]

    return bounded(text, tokens, tokenise, from_end=tokenizer.truncation_side == "left")


def text_parts(text: str) -> Iterator[tuple[int, str]]:
    """Cuts a text of which every token counts into parts that are short enough to tokenise, each
    with its start. They end where a word does, if any does."""
    start = 0
    while len(text) - start > _SHORT_TEXT:
        words = re.match(r".*\S(?= )", text[start : start + _SHORT_TEXT], re.DOTALL)
        end = start + (words.end() if words else _SHORT_TEXT)
        yield start, text[start:end]
        start = end
    yield start, text[start:]


def tokens_of_parts(
    parts: Sequence[tuple[int, str]], tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids of all but special tokens, their spans in the text, and which begin a word."""
    ids, spans, begins = [], [], []
    for start, part in parts:
        tokens = tokenizer(
            part, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids.append(np.array(tokens["input_ids"], np.int32))
        spans.append(np.array(tokens["offset_mapping"], np.int32).reshape(-1, 2) + start)
        begins.append(np.diff(np.array(tokens.word_ids(), int), prepend=-1) != 0)
    return np.concatenate(ids), np.concatenate(spans), np.concatenate(begins)
