"""`generate`: greedy, sampled and beam decoding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from ...errors import InputError
from ...spaces import Architecture
from ..inputs import check_matrix
from ..layers.hooks import check_nothing_added
from ..supernet import Supernet
from .beam_search import BeamSearch, Start
from .defaults import with_defaults
from .settings import GenerationSettings
from .token_rules import TokenRules, token_list

Shapes = dict[str, tuple[int, int]]  # the heads and their size, of each cached tensor


class Caches(NamedTuple):
    """What an export keeps between its decoding steps."""

    past: Shapes
    memory: Shapes  # of an encoder's output


def cache_shapes(prefix: str, heads_and_widths: Iterable[tuple[int, int]]) -> Shapes:
    return {
        f"{prefix}.{number}.{part}": (heads, width // heads)
        for number, (heads, width) in enumerate(heads_and_widths)
        for part in ("key", "value")
    }


@dataclass
class GenerateOutput(ModelOutput):
    """The results of `generate`. Each input's are adjacent, best first. `token_scores` and
    `lengths` cover only the new tokens."""

    sequences: Tensor | None = None
    sequences_scores: Tensor | None = None
    token_scores: Tensor | None = None
    lengths: Tensor | None = None


class GenerativeSupernet(Supernet):
    """A supernet that decodes text."""

    generation_config: GenerationConfig | None = None  # type: ignore[assignment]
    is_language_model = True
    default_new_tokens = 50
    default_beams = 1  # of the commands, where the generation config names none
    stops_early = True  # with beams that the caller asks for, unless told otherwise
    banned_tokens: Sequence[int] = ()
    always_ends = False  # with its end token, which is forced at the limit and is never the first

    @property
    def usual_beams(self) -> int:
        """The beams that it is timed with. Only an encoder-decoder's generation config counts."""
        stated = getattr(self.generation_config, "num_beams", None)
        return stated if stated and self.is_encoder_decoder else self.default_beams

    @property
    def max_prompt_length(self) -> int:
        raise NotImplementedError

    def caches(self) -> Caches:
        raise NotImplementedError

    def start_decoding(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        subnet: Architecture | None,
        beams: int,
        steps: int,
    ) -> Start:
        raise NotImplementedError

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        subnet: Architecture | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        return_dict_in_generate: bool = False,
        **settings: Any,
    ) -> Any:
        """Decodes a padded batch, without dropout. `settings` have Hugging Face's names. A sequence
        is the prompt or the decoder's start, then new tokens."""
        check_nothing_added(self)
        start = partial(self.start_decoding, input_ids, attention_mask, subnet)
        return self.generate_from(
            start,
            input_ids,
            eos_token_id=eos_token_id,
            pad_token_id=pad_token_id,
            return_dict_in_generate=return_dict_in_generate,
            **settings,
        )

    @torch.no_grad()
    def generate_from(
        self,
        start_decoding: Callable[[int, int], Start],
        input_ids: Tensor,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
        return_dict_in_generate: bool = False,
        **settings: Any,
    ) -> Any:
        """`generate` on any decoder, which `start_decoding(beams, steps)` makes."""
        settings = with_defaults(settings, self.generation_config, self.stops_early)
        stored_eos = settings.pop("eos_token_id", self.config.eos_token_id)
        pads = pad_token_id, settings.pop("pad_token_id", self.config.pad_token_id)
        max_length = settings.pop("max_length", None)
        stated = {x.name: settings.pop(x.name, None) for x in fields(TokenRules)}
        stated["suppress_tokens"] = [*self.banned_tokens, *(stated["suppress_tokens"] or ())]
        rules = TokenRules(**{key: value for key, value in stated.items() if value is not None})
        chosen = GenerationSettings(**settings)
        check_matrix("input_ids", input_ids)
        if len(input_ids) == 0:
            raise InputError("input_ids has 0 sequences, and needs at least 1")
        ends = token_list(stored_eos if eos_token_id is None else eos_token_id)
        pad = next(i for i in (*pads, *ends, 0) if i is not None)
        steps = chosen.max_new_tokens or max_length or self.default_new_tokens
        start = start_decoding(chosen.num_beams, steps)
        if max_length:  # which counts the prompt, or the decoder's start
            rooms = (max_length - start.is_real.sum(1)).clamp(min=1).tolist()
            start = start._replace(limits=[*map(min, start.limits, rooms)])
        ends = [end for end in ends if 0 <= end < start.logits.size(1)]
        finished = BeamSearch(chosen, rules, ends, self.always_ends).run(start)
        start.decoder.finish()

        count, device = chosen.num_return_sequences, input_ids.device
        if any(len(results) < count for results in finished):
            raise InputError(f"there are fewer than {count} sequences with a finite score")
        scores, best = zip(*(pair for results in finished for pair in results[:count]), strict=True)
        tokens, token_scores = zip(*(hypothesis.steps() for hypothesis in best), strict=True)
        new = _padded(tokens, pad).to(input_ids)
        sequences = torch.cat([start.prefixes.repeat_interleave(count, 0), new], 1)
        if not return_dict_in_generate:
            return sequences
        return GenerateOutput(
            sequences=sequences,
            sequences_scores=torch.tensor(scores, device=device),
            token_scores=_padded(token_scores, 0).to(device),
            lengths=torch.tensor([*map(len, tokens)], device=device),
        )


def _padded(rows: Iterable[Sequence[float]], padding: int) -> Tensor:
    return pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=padding)
