"""T5-small's training step, and its beam search."""

import random
from pathlib import Path

import pytest
import torch
import transformers

import ehat

from .baseline_t5 import t5_loss
from .machine import DEVICE
from .test_generators import compare_steps, subnets_of

NAME, PREFIX = "google-t5/t5-small", "translate English to German: "
DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "multi30k"
PAIRS, SENTENCES, BEAMS = 64, 8, 4


@pytest.fixture
def corpus():
    """The tokenizer, and Multi30k's validation pairs."""
    if not DATA.exists():
        pytest.skip("../shared/data/multi30k is absent")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    sides = ((DATA / f"val.{side}").read_text().splitlines() for side in ("en", "de"))
    return tokenizer, [(PREFIX + source, target) for source, target in zip(*sides, strict=True)]


def t5_flops(model, subnet, batch):
    config, (encoder, decoder) = model.config, subnet.stack_units()
    n, m, width = batch["attention_mask"].sum(1), (batch["labels"] >= 0).sum(1), config.d_model
    macs = m * width * config.vocab_size
    for heads, ffn_size in encoder.values():
        macs += n * (heads * config.d_kv * (4 * width + 2 * n) + 2 * ffn_size * width)
    for heads, cross_heads, ffn_size in decoder.values():
        macs += m * (heads * config.d_kv * (4 * width + m) + 2 * ffn_size * width)
        macs += cross_heads * config.d_kv * 2 * (width * (m + n) + m * n)
    return 6 * int(macs.sum())


def test_t5_step(compare_times, dtype, corpus, rehearsal):
    (tokenizer, pairs), rng, items = corpus, random.Random(0), []
    tiny = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2}
    config = transformers.AutoConfig.from_pretrained(NAME, **tiny if rehearsal else {})
    model = ehat.SupernetForSeq2SeqLM(config).to(DEVICE)
    for subnet in subnets_of(model.load_space()):
        sources, targets = zip(*rng.sample(pairs, 2 if rehearsal else PAIRS), strict=True)
        batch = tokenizer([*sources], text_target=[*targets], padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == config.pad_token_id] = -100
        items.append((subnet, dict(batch)))
    stock = transformers.T5ForConditionalGeneration(config).to(DEVICE)
    compare_steps(compare_times, dtype, model, stock, t5_loss, items, t5_flops)


def test_t5_beam_search(compare_times, corpus, rehearsal):
    """One sentence at a time, on the real weights. Both sides must write the same."""
    tokenizer, pairs = corpus
    sources = [source for source, _ in pairs[: 1 if rehearsal else SENTENCES]]
    batches = [tokenizer(source, return_tensors="pt").to(DEVICE) for source in sources]
    settings = {"num_beams": BEAMS, "max_new_tokens": 2 if rehearsal else 100}

    def side(kind):
        model = kind.from_pretrained(NAME).to(DEVICE)
        return lambda _: [model.generate(**batch, **settings).tolist() for batch in batches]

    sides = {"baseline": side(transformers.AutoModelForSeq2SeqLM)}
    sides["ehat"] = side(ehat.SupernetForSeq2SeqLM)
    assert sides["ehat"](0) == sides["baseline"](0)
    compare_times(sides, 5, torch.float32, calls=len(batches))
