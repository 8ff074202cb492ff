"""Times checkpoints in plain transformers, in turn, and prints each one's speed-up over the first.

python -m tools.compress_study.timing LOADER LENGTH FOLDER FOLDER ...
"""

import json
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch
import transformers

_NEW_TOKENS = 30


@torch.no_grad()
def speedups(models: Sequence[torch.nn.Module], length: int, seconds: float) -> list[float]:
    ids = torch.randint(1000, 2000, (1, length), generator=torch.Generator().manual_seed(0))
    batch, rounds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, []

    def call(model: torch.nn.Module) -> float:
        start = time.perf_counter()
        if model.can_generate():
            steps = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
            model.generate(**batch, **steps, do_sample=False, pad_token_id=0)
        else:
            model(**batch)
        return time.perf_counter() - start

    # A short call needs one before it, which brings its weights back into the caches.
    end, calls = time.perf_counter() + seconds, 1 if models[0].can_generate() else 2
    while time.perf_counter() < end or len(rounds) < 8:
        rounds.append([[call(model) for _ in range(calls)][-1] for model in models])
    times = np.array(rounds[1:])
    return np.median(times[:, :1] / times, 0).tolist()


if __name__ == "__main__":
    loader, length, *folders = sys.argv[1:]
    load = getattr(transformers, loader).from_pretrained
    models = [load(folder, dtype=torch.float32, trust_remote_code=True) for folder in folders]
    print(json.dumps(speedups(models, int(length), 60 if models[0].can_generate() else 20)))
