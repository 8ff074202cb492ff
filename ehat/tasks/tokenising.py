"""What the tasks ask of a tokenizer, beside its ids."""

import json
from collections.abc import Callable, Sequence

from tokenizers.processors import TemplateProcessing

from ..errors import InputError
from ..types import Tokenizer

_CHARACTERS_PER_TOKEN, _SHORT_TEXT = 16, 2**14


def add_end_tokens(tokenizer: Tokenizer) -> None:
    """GPT's tokenizers add nothing between or after texts. Each then gets an end token, whose row
    has seen all that precedes it."""
    if not tokenizer.num_special_tokens_to_add(pair=True) and tokenizer.eos_token:
        if not tokenizer.is_fast:
            raise InputError(f"{type(tokenizer).__name__} cannot be made to end each text")
        tokenizer.backend_tokenizer.post_processor = _ending(tokenizer)


def remove_end_tokens(tokenizer: Tokenizer, of_any_kind: bool = False) -> None:
    """A language model's prompt must not end."""
    closes = of_any_kind and tokenizer.is_fast and len(tokenizer("")["input_ids"]) > 1
    if closes or adds_end_tokens(tokenizer):
        plain = TemplateProcessing(single="$A", pair="$A $B:1")
        tokenizer.backend_tokenizer.post_processor = plain


def adds_end_tokens(tokenizer: Tokenizer) -> bool:
    own = tokenizer.is_fast and tokenizer.eos_token and tokenizer.backend_tokenizer.post_processor
    if not own:
        return False
    return bool(json.loads(own.__getstate__()) == json.loads(_ending(tokenizer).__getstate__()))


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

    return bounded(text, tokens, tokenise, tokenizer.truncation_side == "left")
