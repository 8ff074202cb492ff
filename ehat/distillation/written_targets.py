"""Has an encoder-decoder write the targets that it will teach (Kim and Rush, 2016)."""

import time
from functools import partial
from pathlib import Path

from ..models.decoding.batches import generate_all
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..storage.files import read_settings, write_json
from .transfer_set import TransferSet

_BATCH_TOKENS, _BATCHES_AT_ONCE = 4096, 4  # the latter are sorted by length together
_LEAST_ROWS = 8


def with_written_targets(
    examples: TransferSet, model: SupernetForSeq2SeqLM, file: Path, seconds: float
) -> TransferSet:
    """The first examples, as many as there is time for, with the model's greedy targets. They are
    kept in the `file`, since a run can go on only with the data that it began with."""
    if not file.exists():
        targets = _written(examples, model, seconds)
        write_json(file, {"rows": examples.origins(range(len(targets))), "targets": targets})
    stored = read_settings(file)
    return examples.with_labels(dict(zip(stored["rows"], stored["targets"], strict=True)))


def _written(examples: TransferSet, model: SupernetForSeq2SeqLM, seconds: float) -> list[list[int]]:
    greedy = partial(model.generate, num_beams=1, do_sample=False, num_return_sequences=1)
    size, start, targets = examples.rows_in(_BATCH_TOKENS), time.perf_counter(), list[list[int]]()
    count = _LEAST_ROWS  # a few show the pace, which summaries make a hundred times slower
    while rows := range(len(examples))[len(targets) : len(targets) + count]:
        prompts = [[*examples[row]["input_ids"]] for row in rows]
        targets += generate_all(greedy, prompts, size, model.device)
        spent = time.perf_counter() - start
        count = min(max(int((seconds - spent) * len(targets) / spent), 0), _BATCHES_AT_ONCE * size)
    return targets
