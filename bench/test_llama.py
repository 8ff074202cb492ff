"""A training step of SmolLM2-135M at 4 × 512 tokens: its time and its memory."""

import json
import statistics

import pytest
import torch
import transformers

import ehat
from ehat.spaces.grouped import Traits
from ehat.spaces.search_space import load_space

from .baseline_llama import llama_loss
from .machine import DEVICE
from .test_generators import compare_steps
from .test_memory import bytes_after_and_at_peak

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
SMALL = SMOLLM2 | {
    "hidden_size": 72,
    "head_dim": 8,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
}
BATCH, ROUNDS = (4, 512), 4


def llama_items(model, batch):
    """Every size changes, the hidden one too. The largest subnet warms up."""
    space = load_space("default", model.full_subnet, Traits(cuts_channels=True))
    subnets = [space.largest, *space.sample_distinct(ROUNDS, seed=0)]
    ids = torch.randint(model.config.vocab_size, (len(subnets), *batch))
    return [(s, {"input_ids": x, "labels": x}) for s, x in zip(subnets, ids, strict=True)]


@pytest.fixture
def work(rehearsal):
    config = transformers.LlamaConfig(**SMALL if rehearsal else SMOLLM2, tie_word_embeddings=True)
    model, hf_model = ehat.SupernetForCausalLM(config), transformers.LlamaForCausalLM(config)
    return model.to(DEVICE), hf_model.to(DEVICE), llama_items(model, (2, 8) if rehearsal else BATCH)


def llama_flops(model, subnet, batch):
    """Attention counts only the pairs of tokens that see each other."""
    (count, n), hidden = batch["input_ids"].shape, subnet.hidden_size
    per_token = hidden * model.config.vocab_size
    for (_, _, width, size), group in zip(subnet.layer_shapes(), subnet.group_sizes(), strict=True):
        per_token += hidden * (2 * width + 2 * width // group + 3 * size) + n * width
    return 6 * count * n * per_token


def test_llama_step(compare_times, dtype, work):
    model, hf_model, items = work
    compare_steps(compare_times, dtype, model, hf_model, llama_loss, items, llama_flops)


def test_llama_memory(benchmark, report, dtype, work):
    """The peak beyond the weights and the moments: activations, logits and gradients."""
    model, hf_model, items = work

    def peak(module, loss):
        def step(subnet, batch):
            with torch.autocast(DEVICE.type, dtype, dtype != torch.float32):
                total = loss(subnet=subnet, **{key: x.to(DEVICE) for key, x in batch.items()})
            total.backward()
            module.zero_grad()

        peaks = (bytes_after_and_at_peak(lambda item=item: step(*item))[1] for item in items[1:3])
        return statistics.mean(peaks) / 2**20

    plain = peak(hf_model, lambda **inputs: llama_loss(hf_model, **inputs))
    ours = benchmark.pedantic(peak, (model, lambda **inputs: model(**inputs).loss))
    report("MiB", {"baseline": plain, "ehat": ours})


if __name__ == "__main__":  # the subnets, for whittle_step.py
    with torch.device("meta"):
        shell = ehat.SupernetForCausalLM(transformers.LlamaConfig(**SMOLLM2))
    print(json.dumps([subnet.to_dict() for subnet, _ in llama_items(shell, (1, 1))]))
