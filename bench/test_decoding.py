"""Greedy decoding of one sequence by SmolLM2-135M, with 16-bit weights."""

import numpy as np
import pytest
import torch
import transformers

import ehat

from .machine import DEVICE, ON_GPU

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M", "The history of the city begins with"
NEW_TOKENS, ROUNDS = 64, 7

# Not the fixture, which would skip a processor without bf16 instructions: one row needs none.
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])


@pytest.fixture
def prompt(rehearsal):
    if rehearsal:
        pytest.skip("needs a real model")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    return tokenizer(PROMPT, return_tensors="pt")["input_ids"].to(DEVICE)


def generating(kind, prompt, dtype):
    model = kind.from_pretrained(MODEL).to(DEVICE, dtype)
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def run(_):
        out = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
        assert out.size(1) == prompt.size(1) + NEW_TOKENS

    return run


def test_decoding_against_generate(compare_times, prompt, dtype):
    kinds = {"baseline": transformers.AutoModelForCausalLM, "ehat": ehat.SupernetForCausalLM}
    sides = {name: generating(kind, prompt, dtype) for name, kind in kinds.items()}
    sides["baseline in fp32"] = generating(kinds["baseline"], prompt, torch.float32)
    compare_times(sides, ROUNDS, dtype, calls=NEW_TOKENS)


@pytest.mark.skipif(ON_GPU, reason="llama.cpp is timed on the CPU")
def test_decoding_against_llama_cpp(compare_times, prompt, dtype, tmp_path):
    """Install `llama-cpp-python` from its source first. Its weights are f16, and it is spared its
    samplers: the next token is the largest logit's."""
    llama_cpp, threads = pytest.importorskip("llama_cpp"), torch.get_num_threads()
    ehat.export(MODEL, tmp_path, gguf="f16")
    peer = llama_cpp.Llama(
        str(tmp_path / "model.gguf"), n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def run(_):
        peer.reset()
        tokens = prompt[0].tolist()
        for _ in range(NEW_TOKENS):
            peer.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(peer.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (peer.n_vocab(),)).argmax())]

    ours = generating(ehat.SupernetForCausalLM, prompt, dtype)
    compare_times({"baseline": run, "ehat": ours}, ROUNDS, dtype, calls=NEW_TOKENS)
