"""The entries of a generation config that ban or force tokens, and so have no flag."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import transformers
from torch import Tensor

from ...errors import InputError
from .settings import GenerationSettings


def token_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    """Each field is a keyword of `generate`, and means what it does in transformers."""

    early_stopping: bool | Literal["never"] = False
    min_length: int = 0  # which counts the prompt, or the decoder's start
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    renormalize_logits: bool = False

    def __post_init__(self) -> None:
        if self.early_stopping not in (True, False, "never"):
            raise InputError(
                f"early_stopping is True, False or 'never', not {self.early_stopping!r}"
            )

    @property
    def forced_ends(self) -> list[int]:
        return token_list(self.forced_eos_token_id)

    def least_new_tokens(self, settings: GenerationSettings, is_real: Tensor) -> list[int]:
        """The tokens that must follow each prefix before an end may."""
        if settings.min_new_tokens or not self.min_length:
            return [settings.min_new_tokens] * len(is_real)
        return (self.min_length - is_real.sum(1)).tolist()

    def processors(
        self, settings: GenerationSettings, prefix_length: int, ends: list[int], logits: Tensor
    ) -> transformers.LogitsProcessorList:
        """transformers' own processors for the rules that are on."""
        vocab_size, first = logits.size(1), self.forced_bos_token_id
        named = [*self.forced_ends, *([] if first is None else [first])]
        named += [token for word in self.bad_words_ids for token in word]
        if wrong := [token for token in named if not 0 <= token < vocab_size]:
            raise InputError(f"the token {wrong[0]} is outside the model's 0 to {vocab_size - 1}")
        found, device = transformers.LogitsProcessorList(), str(logits.device)
        if size := settings.no_repeat_ngram_size:
            found.append(transformers.NoRepeatNGramLogitsProcessor(size))
        if words := [[*word] for word in self.bad_words_ids]:
            found.append(transformers.NoBadWordsLogitsProcessor(words, ends or None))
        if first is not None:
            found.append(transformers.ForcedBOSTokenLogitsProcessor(first))
        if tokens := self.suppress_tokens:
            found.append(transformers.SuppressTokensLogitsProcessor(tokens, device))
        if tokens := self.begin_suppress_tokens:
            begin = prefix_length + (first is not None and prefix_length == 1)
            found.append(transformers.SuppressTokensAtBeginLogitsProcessor(tokens, begin, device))
        return found
