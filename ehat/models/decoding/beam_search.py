"""The search for each input's best sequences. Greedy decoding and sampling are a beam of one."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .settings import GenerationSettings
from .token_rules import TokenRules


class Decoder(Protocol):
    """What the search needs of `CachedDecoder`, or of an export."""

    def step(
        self, tokens: Sequence[int], parents: Sequence[int], sentences: Sequence[int]
    ) -> Tensor: ...

    def finish(self) -> None: ...


class Start(NamedTuple):
    """A decoder that has read the prompts."""

    decoder: Decoder
    logits: Tensor  # of each sentence's first new token
    limits: list[int]  # of each sentence's new tokens
    prefixes: Tensor  # what the returned sequences begin with
    is_real: Tensor  # which of those tokens are not padding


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


Finished = list[tuple[float, Hypothesis]]  # with their scores, the best first


def _seen_in(start: Start) -> Tensor:
    """Whether each sentence's prefix has each token."""
    counts, real = torch.zeros_like(start.logits, dtype=torch.int64), start.is_real
    return counts.scatter_add_(1, (start.prefixes * real).to(counts), real.to(counts)) > 0


class BeamSearch(NamedTuple):
    """Beam search, in which only an end among a step's best candidates counts.

    A model that `always_ends` follows fairseq: its end token is forced at the limit, at its own
    score, and is never the first. There the first hypotheses to end stay, and elsewhere the best.
    """

    settings: GenerationSettings
    rules: TokenRules
    ends: list[int]
    always_ends: bool

    def run(self, start: Start) -> list[Finished]:
        beams, logits, limits = self.settings.num_beams, start.logits, start.limits
        finished: list[Finished] = [[] for _ in limits]
        alive = {sentence: [Hypothesis()] for sentence in range(len(limits))}
        seen = None if self.settings.repetition_penalty == 1 else _seen_in(start)
        processors = self.rules.processors(self.settings, start.prefixes.size(1), self.ends, logits)
        ids = start.prefixes.to(logits.device, torch.int64)
        least = self.rules.least_new_tokens(self.settings, start.is_real)
        for length in range(1, max(limits) + 1):
            at_limit = [length == limits[sentence] for sentence in alive]
            is_short = [length <= max(least[sentence], self.always_ends) for sentence in alive]
            scores = processors(ids, self._scores(logits, seen))  # type: ignore[arg-type]
            scores = self._ended(scores.view(len(alive), -1, scores.size(1)), is_short, at_limit)
            candidates = self._candidates(scores, [*alive.values()])
            following, parents, places = {}, [], []
            for place, (sentence, hypotheses) in enumerate(alive.items()):
                going, ended = [], finished[sentence]
                for rank, (total, beam, token) in enumerate(candidates[place]):
                    extended = Hypothesis(total, token, hypotheses[beam])
                    if token not in self.ends and not at_limit[place]:
                        going.append((extended, place * len(hypotheses) + beam))
                    elif rank < beams and not (self.always_ends and len(ended) == beams):
                        ended.append((total / length**self.settings.length_penalty, extended))
                ended[:] = sorted(ended, key=lambda result: -result[0])[:beams]
                if going and self._may_improve(ended, going[0][0], length, limits[sentence]):
                    # A vocabulary may be too small to fill the beams. The spare ones never win.
                    going += [(going[0][0]._replace(total=-math.inf), going[0][1])] * beams
                    following[sentence] = [hypothesis for hypothesis, _ in going[:beams]]
                    parents += [parent for _, parent in going[:beams]]
                    places.append(place)
            if not (alive := following):
                break
            tokens = [hypothesis.token for kept in alive.values() for hypothesis in kept]
            logits = start.decoder.step(tokens, parents, places)
            if seen is not None or processors:
                latest = torch.tensor(tokens, device=logits.device)[:, None]
                seen = None if seen is None else seen[parents].scatter_(1, latest, value=True)
                ids = torch.cat([ids[parents], latest], 1)
        return finished

    def _may_improve(self, ended: Finished, best: Hypothesis, length: int, limit: int) -> bool:
        """Whether a sentence goes on, by transformers' three rules of `early_stopping`."""
        beams, penalty = self.settings.num_beams, self.settings.length_penalty
        if len(ended) < beams:
            return True
        if beams == 1 or self.rules.early_stopping is True:
            return False
        length = limit if self.rules.early_stopping == "never" and penalty > 0 else length
        return best.total / length**penalty > ended[-1][0]

    def _scores(self, logits: Tensor, seen: Tensor | None) -> Tensor:
        """The log-probabilities. As in transformers, the repetition penalty falls on the logits,
        but with beams on the log-probabilities."""
        if seen is None:
            return logits.float().log_softmax(1)
        has_beams, penalty = self.settings.num_beams > 1, self.settings.repetition_penalty
        scores = logits.float().log_softmax(1) if has_beams else logits.float()
        scores = scores.where(~seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        return scores if has_beams else scores.log_softmax(1)

    def _ended(self, scores: Tensor, is_short: list[bool], at_limit: list[bool]) -> Tensor:
        """Bans the end tokens where a sentence is too short, and forces any at its limit."""
        short, last = ([n for n, flag in enumerate(x) if flag] for x in (is_short, at_limit))
        forced = self.ends if self.always_ends else self.rules.forced_ends
        endings = scores[last][..., forced] if last and self.always_ends else 0.0
        for end in self.ends if short else ():
            scores[short, :, end] = -math.inf
        if last and forced:
            only_ends = torch.full_like(scores[last], -math.inf)
            only_ends[..., forced] = endings
            scores[last] = only_ends
        if self.rules.renormalize_logits:  # a spare beam has no finite score
            return scores.log_softmax(2).nan_to_num(-math.inf, neginf=-math.inf)
        return scores

    def _candidates(
        self, scores: Tensor, alive: list[list[Hypothesis]]
    ) -> list[list[tuple[float, int, int]]]:
        """Each sentence's candidates, best first: a total log-probability, a beam and a token."""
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
