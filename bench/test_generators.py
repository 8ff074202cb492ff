"""Training steps of HAT and GPT-2, and HAT's latency protocol."""

import random
import statistics

import pytest
import torch
import transformers

import ehat
import ehat_kernels as ek
from ehat.models.hat.config import hat_config

from .baseline_generators import gpt_loss, hat_decode, hat_loss
from .machine import DEVICE, DTYPES, ON_GPU
from .workload import Loop, OwnLoop

ROUNDS, HAT_TOKENS, GPT_BATCH = 8, 4096, (8, 256)
SENTENCE, BEAMS, TIMED_SUBNETS = 30, 4, 5


def hat_model(rehearsal):
    """HAT's space0 for WMT, or a sixteenth of its widths."""
    scale = 16 if rehearsal else 1
    settings = {"share_all_embeddings": True, "qkv_dim": 512 // scale}
    settings |= {"dropout": 0.3, "attention_dropout": 0.1}
    for side, depths in ("encoder", [6]), ("decoder", [1, 2, 3, 4, 5, 6]):
        for name, choices in ("embed", [512, 640]), ("ffn_embed_dim", [1024, 2048, 3072]):
            settings[f"{side}_{name}_choice"] = [size // scale for size in choices]
        settings |= {f"{side}_embed_dim": 640 // scale, f"{side}_ffn_embed_dim": 3072 // scale}
        settings |= {f"{side}_layer_num_choice": depths}
        settings |= {f"{side}_self_attention_heads_choice": [4, 8]}
    settings |= {"decoder_ende_attention_heads_choice": [4, 8]}
    settings |= {"decoder_arbitrary_ende_attn_choice": [-1, 1, 2]}
    return ehat.SupernetForTranslation(hat_config(settings, 32768 // scale, None, "")).to(DEVICE)


def hat_batch(rng, vocab_size, tokens):
    """As batching by tokens makes them: each pair's longer side has the batch's length."""
    length = rng.randint(15, 45)
    pairs = [[length, rng.randint(length * 3 // 4, length)] for _ in range(tokens // length)]
    sources, targets = torch.tensor([rng.sample(pair, 2) for pair in pairs]).T[..., None]
    places, ids = torch.arange(length), torch.randint(4, vocab_size, (2, len(pairs), length))
    return {
        "input_ids": ids[0].where(places >= length - sources, 1),
        "attention_mask": (places >= length - sources).long(),
        "decoder_input_ids": ids[1].roll(1, 1).where(places < targets, 1),
        "labels": ids[1].where(places < targets, -100),
    }


def hat_flops(model, subnet, batch):
    e, d, inner = subnet.encoder_width, subnet.decoder_width, model.config.qkv_dim
    n, m = batch["attention_mask"].sum(1), (batch["labels"] >= 0).sum(1)
    macs = m * d * model.config.vocab_size
    for size in subnet.encoder_ffn_sizes:
        macs += n * (4 * inner + 2 * size) * e + 2 * n * n * inner
    for size, k in zip(subnet.decoder_ffn_sizes, subnet.attended_layers, strict=True):
        macs += m * (6 * inner + 2 * size) * d + (m * m + 2 * k * n * (e + m)) * inner
    return 6 * int(macs.sum())


def gpt_flops(model, subnet, batch):
    (count, n), hidden = batch["input_ids"].shape, subnet.hidden_size
    per_token = (
        sum(4 * hidden + 2 * size + n for size in subnet.ffn_sizes) + model.config.vocab_size
    )
    return 6 * count * n * hidden * per_token


def compare_steps(compare_times, dtype, model, hf_model, plain_loss, items, flops):
    """Checks first that the two sides compute the same loss."""
    hf_model.load_state_dict(model.state_dict(), strict=False)
    plain = Loop(hf_model, torch.optim.AdamW(hf_model.parameters(), 2e-5, fused=True), dtype)
    plain.loss = lambda subnet, batch: plain_loss(hf_model, subnet, **batch)
    ours = OwnLoop(model, ek.SlicedAdamW(model.parameters(), 2e-5), dtype)
    ours.loss = lambda subnet, batch: model(**batch, subnet=subnet).loss
    subnet, batch = items[1][0], {key: x[:2].to(DEVICE) for key, x in items[1][1].items()}
    model.eval(), hf_model.eval()
    torch.testing.assert_close(ours.loss(subnet, batch), plain.loss(subnet, batch))
    model.train(), hf_model.train()

    def side(loop):
        if ON_GPU:  # meets every shape before it is timed
            for item in items:
                loop.step(*item)
        return lambda number: loop.step(*items[number])

    work = statistics.mean(flops(model, *item) for item in items[1:])
    compare_times(
        {"baseline": side(plain), "ehat": side(ours)}, len(items) - 1, dtype, work, statistics.mean
    )


def subnets_of(space):
    """The largest allocates the optimizer's state for every layer."""
    return [space.largest, *space.sample_distinct(ROUNDS, seed=0)]


def test_translation_step(compare_times, dtype, rehearsal):
    model, rng = hat_model(rehearsal), random.Random(0)
    vocab_size, tokens = model.config.vocab_size, 128 if rehearsal else HAT_TOKENS
    items = [(s, hat_batch(rng, vocab_size, tokens)) for s in subnets_of(model.load_space())]
    compare_steps(compare_times, dtype, model, hat_model(rehearsal), hat_loss, items, hat_flops)


def test_gpt_step(compare_times, setting, dtype, rehearsal):
    small = {"n_embd": 48, "n_layer": 2, "n_inner": 64} if rehearsal else {}
    config, items = transformers.GPT2Config(**small), []
    for subnet in subnets_of(setting[1]):
        ids = torch.randint(config.vocab_size, (2, 8) if rehearsal else GPT_BATCH)
        items.append((subnet, {"input_ids": ids, "labels": ids}))
    model, hf_model = ehat.SupernetForCausalLM(config), transformers.GPT2LMHeadModel(config)
    compare_steps(
        compare_times, dtype, model.to(DEVICE), hf_model.to(DEVICE), gpt_loss, items, gpt_flops
    )


@torch.no_grad()
def cached_decode(model, subnet, source, tokens):
    steps, beams = tokens.shape
    decoder = model.start_decoding(source, None, subnet, beams, steps).decoder
    for step, row in enumerate(tokens[1:].tolist()):
        logits = decoder.step(row, range(beams) if step else [0] * beams, [0])
    decoder.finish()
    return logits


def trimmed_mean(times):
    tenth = len(times) // 10
    return statistics.mean(sorted(times)[tenth : len(times) - tenth])


@pytest.mark.parametrize("precision", DTYPES if ON_GPU else ["fp32", "bf16"])
def test_translation_latency(compare_times, precision, rehearsal):
    """Both sides hold their weights in that dtype, so that neither casts. Four rows need no bf16
    instructions, so no processor is skipped."""
    torch.manual_seed(0)
    model, dtype = hat_model(rehearsal).eval(), DTYPES[precision]
    subnets = model.load_space().sample_distinct(TIMED_SUBNETS, seed=0)
    source = torch.randint(4, model.config.vocab_size, (1, SENTENCE), device=DEVICE)
    tokens = torch.randint(4, model.config.vocab_size, (SENTENCE, BEAMS), device=DEVICE)
    tokens[0] = model.config.eos_token_id
    both = (decode(model, subnets[0], source, tokens) for decode in (cached_decode, hat_decode))
    torch.testing.assert_close(*both, rtol=0, atol=1e-4)
    model.to(dtype)

    def side(decode):
        return lambda _: [decode(model, subnet, source, tokens) for subnet in subnets]

    sides = {"baseline": side(hat_decode), "ehat": side(cached_decode)}
    compare_times(sides, 10, dtype, average=trimmed_mean, calls=len(subnets))
