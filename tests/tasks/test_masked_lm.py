import tracemalloc

import pytest
import torch

import ehat
from ehat.data.collate import Collator

from ..support.models import tiny_model, tiny_tokenizer


def test_blocks_hold_every_token_once_and_follow_the_file(tmp_path):
    file, tokenizer = tmp_path / "corpus.txt", tiny_tokenizer()
    file.write_bytes("\ufeffa b\r\n\r\n c d e\r\n".encode())
    blocks = [tokenizer.decode(block["input_ids"]) for block in ehat.TextBlocks(file, tokenizer, 5)]
    assert blocks == ["[CLS] a b c [SEP]", "[CLS] d e [SEP]"]
    file.write_text("a [MASK] " * 3000)  # one line, which is cut between words
    assert ehat.TextBlocks(file, tokenizer, 6002)[0]["input_ids"] == [2, *[5, 4] * 3000, 3]
    file.write_text(" \n")
    with pytest.raises(ehat.InputError, match="has no text"):
        ehat.TextBlocks(file, tokenizer, 5)


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    peaks, tokenizer = [], tiny_tokenizer()
    for lines in 2000, 20_000:
        (file := tmp_path / f"{lines}.txt").write_text("a b c d e f g h\n" * lines)
        tracemalloc.start()
        assert len(ehat.TextBlocks(file, tokenizer, 10)) == lines
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_masking_follows_berts_rule_and_each_example_s_seed():
    model = tiny_model(ehat.SupernetForMaskedLM, max_position_embeddings=64)
    collate, ids = Collator(model, tiny_tokenizer()), [2, *range(5, 25), *range(5, 25), 3]
    batch = collate([{"input_ids": ids}] * 1000, [[seed] for seed in range(1000)])
    chosen, original = batch["labels"] != -100, torch.tensor(ids).expand(1000, -1)
    assert (chosen.sum(1) == 6).all() and not chosen[:, [0, -1]].any()
    assert torch.equal(batch["input_ids"].where(~chosen, batch["labels"]), original)
    shown = batch["input_ids"][chosen]
    shares = [(shown == token).float().mean().item() for token in (4, original[chosen])]
    assert shares == pytest.approx([0.8, 0.1 + 0.1 / 25], abs=0.015) and shown.min() == 4
    alone = collate([{"input_ids": ids}], [[7]])
    assert torch.equal(alone["input_ids"][0], batch["input_ids"][7])
    with pytest.raises(ehat.InputError, match="needs a tokenizer with a mask token"):
        Collator(model)([{"input_ids": ids}], [[0]])
