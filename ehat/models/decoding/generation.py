"""Greedy, sampled and beam decoding. The first two are a beam of one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from .decoder import CachedDecoder
from .defaults import with_defaults
from .settings import GenerationSettings

Shapes = dict[str, tuple[int, int]]  # the heads and their size, of each cached tensor


class Caches(NamedTuple):
    """What an export keeps between its decoding steps."""

    past: Shapes
    memory: Shapes  # of a translation's source


def cache_shapes(prefix: str, heads_and_widths: Iterable[tuple[int, int]]) -> Shapes:
    return {
        f"{prefix}.{number}.{part}": (heads, width // heads)
        for number, (heads, width) in enumerate(heads_and_widths)
        for part in ("key", "value")
    }


class Start(NamedTuple):
    """A decoder that has read the prompts."""

    decoder: CachedDecoder
    logits: Tensor  # of each sentence's first new token
    limits: list[int]  # of each sentence's new tokens
    prefixes: Tensor  # what the returned sequences begin with


class Hypothesis(NamedTuple):
    """A beam's tokens, linked from the last one backwards, so that extending it copies nothing."""

    total: float = 0.0
    token: int = -1
    parent: "Hypothesis | None" = None

    def steps(self) -> tuple[list[int], list[float]]:
        """The hypothesis's tokens, and their log-probabilities."""
        tokens, scores, link = [], [], self
        while link.parent is not None:
            tokens.append(link.token)
            scores.append(link.total - link.parent.total)
            link = link.parent
        return tokens[::-1], scores[::-1]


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
    banned_tokens: Sequence[int] = ()
    always_ends = False  # with its end token, which is forced at the limit and is never the first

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

    @torch.no_grad()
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
        """Decodes a padded batch, without dropout. `settings` are those of `ehat generate`, under
        Hugging Face's names. A sequence is the prompt or the decoder's start, then new tokens."""
        check_nothing_added(self)
        settings = with_defaults(settings, self.generation_config)
        stored_eos = settings.pop("eos_token_id", self.config.eos_token_id)
        pads = pad_token_id, settings.pop("pad_token_id", self.config.pad_token_id)
        max_length = settings.pop("max_length", None)
        chosen = GenerationSettings(**settings)
        check_matrix("input_ids", input_ids)
        if len(input_ids) == 0:
            raise InputError("input_ids has 0 sequences, and needs at least 1")
        eos = stored_eos if eos_token_id is None else eos_token_id
        ends = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
        pad = next(i for i in (*pads, *ends, 0) if i is not None)
        steps = chosen.max_new_tokens or max_length or self.default_new_tokens
        start = self.start_decoding(input_ids, attention_mask, subnet, chosen.num_beams, steps)
        if max_length:  # which counts the prompt
            real = torch.ones_like(input_ids) if attention_mask is None else attention_mask != 0
            rooms = (max_length - real.sum(1)).clamp(min=1).tolist()
            start = start._replace(limits=[*map(min, start.limits, rooms)])
        ends = [end for end in ends if 0 <= end < start.logits.size(1)]
        search = _BeamSearch(chosen, ends, banned=self.banned_tokens, always_ends=self.always_ends)
        finished = search.run(start, attention_mask)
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


def _seen_in(start: Start, mask: Tensor | None) -> Tensor:
    """Whether each sentence's prefix has each token. A source's mask is not a prefix's."""
    ids, counts = start.prefixes, torch.zeros_like(start.logits, dtype=torch.int64)
    real = torch.ones_like(ids) if mask is None or mask.shape != ids.shape else mask != 0
    return counts.scatter_add_(1, (ids * real).to(counts), real.to(counts)) > 0


class _BeamSearch(NamedTuple):
    """Beam search by HAT's rule: a sentence ends once as many hypotheses as it has beams have
    ended, and only an end among a step's best candidates counts."""

    settings: GenerationSettings
    ends: list[int]
    banned: Sequence[int]
    always_ends: bool

    def run(self, start: Start, mask: Tensor | None) -> list[list[tuple[float, Hypothesis]]]:
        beams, logits, limits = self.settings.num_beams, start.logits, start.limits
        finished: list[list[tuple[float, Hypothesis]]] = [[] for _ in limits]
        alive = {sentence: [Hypothesis()] for sentence in range(len(limits))}
        seen = None if self.settings.repetition_penalty == 1 else _seen_in(start, mask)
        for length in range(1, max(limits) + 1):
            at_limit = [length == limits[sentence] for sentence in alive]
            scores = self._scores(logits, seen)
            candidates = self._candidates(scores, [*alive.values()], length, at_limit)
            following, parents, places = {}, [], []
            for place, (sentence, hypotheses) in enumerate(alive.items()):
                going = []
                for rank, (total, beam, token) in enumerate(candidates[place]):
                    extended = Hypothesis(total, token, hypotheses[beam])
                    if token not in self.ends and not at_limit[place]:
                        going.append((extended, place * len(hypotheses) + beam))
                    elif rank < beams and len(finished[sentence]) < beams:
                        score = total / length**self.settings.length_penalty
                        finished[sentence].append((score, extended))
                if going and len(finished[sentence]) < beams:
                    # A vocabulary may be too small to fill the beams. The spare ones never win.
                    going += [(going[0][0]._replace(total=-math.inf), going[0][1])] * beams
                    following[sentence] = [hypothesis for hypothesis, _ in going[:beams]]
                    parents += [parent for _, parent in going[:beams]]
                    places.append(place)
            if not (alive := following):
                break
            tokens = [hypothesis.token for kept in alive.values() for hypothesis in kept]
            logits = start.decoder.step(tokens, parents, places)
            if seen is not None:
                latest = torch.tensor(tokens, device=seen.device)[:, None]
                seen = seen[parents].scatter_(1, latest, value=True)
        return [sorted(results, key=lambda result: -result[0]) for results in finished]

    def _scores(self, logits: Tensor, seen: Tensor | None) -> Tensor:
        """The log-probabilities. As in transformers, the repetition penalty falls on the logits,
        but with beams on the log-probabilities."""
        if seen is None:
            return logits.float().log_softmax(1)
        has_beams, penalty = self.settings.num_beams > 1, self.settings.repetition_penalty
        scores = logits.float().log_softmax(1) if has_beams else logits.float()
        scores = scores.where(~seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        return scores if has_beams else scores.log_softmax(1)

    def _candidates(
        self, scores: Tensor, alive: list[list[Hypothesis]], length: int, at_limit: list[bool]
    ) -> list[list[tuple[float, int, int]]]:
        """Each sentence's candidates, best first: a total log-probability, a beam and a token."""
        scores = scores.view(len(alive), -1, scores.size(1))
        for token in self.banned:
            scores[..., token] = -math.inf
        for end in self.ends:
            forced = [place for place, stops in enumerate(at_limit) if stops and self.always_ends]
            ending = scores[forced, :, end]
            if length <= max(self.settings.min_new_tokens, self.always_ends):
                scores[..., end] = -math.inf
            if forced:
                scores[forced] = -math.inf
                scores[forced, :, end] = ending
        if self.settings.do_sample:
            tokens = self._sample(scores[:, 0])[:, None]
            values = scores.gather(2, tokens)
        else:  # more than the beams, since some of each beam's may be ends
            count = self.settings.num_beams + len(self.ends) + 1
            values, tokens = scores.topk(min(count, scores.size(2)))
        candidates = []
        for hypotheses, gains, choices in zip(alive, values.tolist(), tokens.tolist(), strict=True):
            every = [
                (hypothesis.total + gain, beam, token)
                for beam, hypothesis in enumerate(hypotheses)
                for gain, token in zip(gains[beam], choices[beam], strict=True)
            ]
            candidates.append(sorted((c for c in every if c[0] > -math.inf), key=lambda c: -c[0]))
        return candidates

    def _sample(self, scores: Tensor) -> Tensor:
        """Draws each row's token, by top-k and nucleus sampling."""
        top_k, top_p = self.settings.top_k, self.settings.top_p
        if not top_k and top_p == 1:
            return (scores / self.settings.temperature).softmax(1).multinomial(1)
        scores, tokens = scores.topk(min(top_k or scores.size(1), scores.size(1)))
        probabilities = (scores / self.settings.temperature).softmax(1)
        is_inside = probabilities.cumsum(1) - probabilities <= top_p
        return tokens.gather(1, (probabilities * is_inside).multinomial(1))
