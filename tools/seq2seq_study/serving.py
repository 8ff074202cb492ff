"""Times and scores checkpoints in plain transformers."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers

from ehat.iteration import batched

T5, PREFIX = "google-t5/t5-small", "translate English to German: "
BART = "facebook/bart-large-mnli"
_MOST_NEW_TOKENS = 100


def load(name: str, head: str = "Seq2SeqLM") -> transformers.PreTrainedModel:
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        name, trust_remote_code=True
    )


def speedup(source: Callable[[], object], result: Callable[[], object], seconds: float) -> float:
    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    end, ratios = time.perf_counter() + seconds, []
    while time.perf_counter() < end or len(ratios) < 6:
        ratios.append(timed(source) / timed(result))
    return float(np.median(ratios[1:]))


def one_translation(model: transformers.PreTrainedModel) -> Callable[[], object]:
    """A greedy one of Multi30k's mean lengths."""
    ids = torch.randint(1000, 2000, (1, 21), generator=torch.Generator().manual_seed(0))
    return lambda: model.generate(ids, min_new_tokens=17, max_new_tokens=17)


def translations(model: transformers.PreTrainedModel, sources: Sequence[str]) -> list[list[int]]:
    """Greedy ones, in batches of like length, each without its start and its padding."""
    tokenizer, written = transformers.AutoTokenizer.from_pretrained(T5), {}
    for texts in batched(sorted({*sources}, key=len), 128):
        batch = tokenizer([PREFIX + text for text in texts], padding=True, return_tensors="pt")
        rows = model.generate(**batch, max_new_tokens=_MOST_NEW_TOKENS)[:, 1:]
        written |= zip(
            texts, (row[row != tokenizer.pad_token_id].tolist() for row in rows), strict=True
        )
    return [written[text] for text in sources]


@torch.no_grad()
def entailments(model: transformers.PreTrainedModel, pairs: Sequence[Sequence[str]]) -> np.ndarray:
    """Each pair's logits."""
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(BART), {}
    for some in batched(sorted(map(tuple, pairs), key=lambda pair: len("".join(pair))), 16):
        batch = tokenizer(*map(list, zip(*some, strict=True)), padding=True, return_tensors="pt")
        found |= zip(some, model(**batch, use_cache=False).logits.numpy(), strict=True)
    return np.stack([found[tuple(pair)] for pair in pairs])
