"""GGUF exports, in llama.cpp itself wherever its programs are on PATH."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

import ehat

from ..support.llamas import TEMPLATE, save_llama
from ..support.runs import ROOT

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is absent"
)
TEXT = " ".join((ROOT / "LICENSE").read_text().split())[:3000]
ODD = "It's 1887:  a naïve café,\n\n\t東京 costs 3.50 €!"
SIZES = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16, "use_sliding_window": False}
SIZES |= {"vocab_size": 500, "sliding_window": None}
CUT = ehat.Subnet(64, [4] * 3, [64] * 3, [16] * 3, [0, 2, 3], [2] * 3)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}
CONTEXT = 64


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenizer_like(kind):
    """Trained here. It splits as Qwen's does, as GPT-2's, or else as SentencePiece."""
    if kind in ("llama", "qwen2", "qwen3"):
        like = transformers.GPT2Tokenizer if kind == "llama" else transformers.Qwen2Tokenizer
        return like().train_new_from_iterator([TEXT], 480)
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        [TEXT], tokenizers.trainers.BpeTrainer(vocab_size=480, special_tokens=specials)
    )
    learned = json.loads(learner.to_str())["model"]
    merges = [*map(tuple, learned["merges"])]
    if kind == "gemma3_text":
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
        return transformers.GemmaTokenizer(learned["vocab"], merges, add_bos_token=True, **names)
    tokenizer = transformers.LlamaTokenizer(learned["vocab"], merges, add_bos_token=True)
    if kind == "phi3":
        stripping = [
            tokenizers.AddedToken(x, rstrip=True, special=True) for x in ("</s>", "<|end|>")
        ]
        tokenizer.add_tokens([tokenizers.AddedToken("<|endoftext|>", special=True), *stripping])
    return tokenizer


def save(kind, **changes):
    save_llama(kind, **SIZES | changes)
    tokenizer = tokenizer_like(kind)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("model")


def llama_cpp(program, text, *flags):
    Path("text.txt").write_text(text, encoding="utf-8")
    command = [program, "-m", "out/model.gguf", "-f", "text.txt", "--no-escape", *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@torch.no_grad()
def perplexities(source, subnet, chunks):
    """llama.cpp's and eHAT's. It scores each chunk's second half, and puts a start token first."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    for text in TEXT, ODD:
        ids = json.loads(llama_cpp("llama-tokenize", text, "--ids").stdout)
        assert ids == tokenizer(text).input_ids
    ids = torch.tensor(tokenizer(TEXT).input_ids[: chunks * CONTEXT]).view(chunks, CONTEXT)
    if start := tokenizer("").input_ids:
        ids[:, 0] = start[0]
    labels = ids.where(torch.arange(CONTEXT) > CONTEXT // 2, -100)
    model = ehat.SupernetForCausalLM.from_pretrained(source, dtype=torch.float32)
    flags = "-c", str(CONTEXT), "-b", str(CONTEXT), "--chunks", str(chunks), "-t", "1"
    # On a busy machine, it may exit before its logging thread has written the last lines.
    runs = (llama_cpp("llama-perplexity", TEXT, *flags) for _ in range(10))
    results = (re.search(rf"\[{chunks}\]([\d.]+),", said.stdout) for said in runs)
    theirs = next(filter(None, results))[1]
    return float(theirs), math.exp(model(ids, labels=labels, subnet=subnet).loss)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "stored", "changes"),
    [
        ("llama", "f16", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("mistral", "f16", {"rope_parameters": LINEAR}),
        ("qwen2", "f16", {}),
        ("qwen3", "f16", {}),
        ("phi3", "f16", {}),
        (
            "gemma3_text",
            "f16",
            {
                "sliding_window": 9,
                "sliding_window_pattern": 3,
                "rope_scaling": LINEAR,
                "rope_local_base_freq": 20.0,
            },
        ),
        ("llama", "q8_0", {}),
    ],
)
def test_llama_cpp_gives_the_same_ids_and_perplexity(kind, stored, changes):
    save(kind, **changes)
    for subnet in CUT, None:
        ehat.export("model", "out", subnet=subnet or "largest", gguf=stored, overwrite=True)
        theirs, ours = perplexities("model", subnet, 4)
        assert theirs == pytest.approx(ours, rel=0.002 if stored == "f16" else 0.02)


@needs_llama_cpp
def test_a_cut_of_the_real_smollm2(from_the_hub):
    name = from_the_hub("HuggingFaceTB/SmolLM2-135M")
    layers = [n for n in range(30) if n not in (13, 25)]
    subnet = ehat.Subnet(576, [9] * 28, [1504] * 28, None, layers, [3] * 28)
    ehat.export(name, "out", subnet=subnet, gguf="f16")
    theirs, ours = perplexities(name, subnet, 2)
    print(f"llama.cpp {theirs}, eHAT {ours}")
    assert theirs == pytest.approx(ours, rel=0.02)


def test_a_sentencepiece_tokenizer_adds_no_space_to_a_line():
    tokenizer = tokenizer_like("mistral")
    Path("text.txt").write_text(text := "the Work\nand the\n License\n")
    assert tokenizer.decode(ehat.TextBlocks("text.txt", tokenizer, 99)[0]["input_ids"][1:]) == text


def test_four_bits_keep_the_weights_roughly_and_the_template():
    save("qwen3")
    ehat.export("model", "out", subnet=CUT, gguf="q4_0")
    file, exact = gguf.GGUFReader("out/model.gguf"), transformers.AutoModel.from_pretrained("out")
    stored = {tensor.name: tensor for tensor in file.tensors}
    down, weight = stored["blk.1.ffn_down.weight"], exact.layers[1].mlp.down_proj.weight
    assert (down.tensor_type.name, stored["output.weight"].tensor_type.name) == ("Q4_0", "Q8_0")
    error = torch.tensor(gguf.dequantize(down.data, down.tensor_type)) - weight
    assert error.norm() < 0.12 * weight.norm()
    assert file.get_field("tokenizer.chat_template").contents() == TEMPLATE
    ehat.export("model", "out", subnet=CUT, overwrite=True)
    assert not Path("out/model.gguf").exists()


@pytest.mark.parametrize(
    ("subnet", "stored", "cause"),
    [
        (ehat.Subnet(64, [4, 4], [32, 64], None, None, [2, 2]), "f16", "all layers alike"),
        (ehat.Subnet(96, [4], [64], [16], None, [2]), "f16", "fill its width"),
        (ehat.Subnet(64, [4], [40], None, None, [2]), "q8_0", "unlike 40"),
        (CUT, "q5_k", "must be one of"),
    ],
)
def test_what_llama_cpp_cannot_load_is_refused(subnet, stored, cause):
    save_llama("qwen2", **SIZES)
    with pytest.raises(ehat.InputError, match=cause):
        ehat.export("model", "out", subnet=subnet, gguf=stored)
    assert not Path("out").exists()


def with_rules(change):
    """Saves a tokenizer whose rules no class of transformers' will rebuild."""
    rules = json.loads(tokenizer_like("qwen2").backend_tokenizer.to_str())
    change(rules)
    backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained("model")
    return tokenizer


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (lambda rules: rules.update(normalizer={"type": "Lowercase"}), {}, "normaliser Lowercase"),
        (lambda rules: rules["model"].update(ignore_merges=True), {}, "ignore_merges"),
        (lambda rules: None, {"hidden_act": "relu"}, "hidden_act is relu"),
        (lambda rules: None, {"eos_token_id": [0, 5, 6, 7]}, "over 3 end tokens"),
    ],
)
def test_what_llama_cpp_cannot_be_told_is_refused(change, config, cause):
    save_llama("llama", **SIZES | config)
    with_rules(change)
    with pytest.raises(ehat.InputError, match=cause):
        ehat.export("model", "out", gguf="f16")


def test_the_file_states_the_sampling_the_templates_and_a_closing_token():
    save_llama("llama", **SIZES)
    tokenizer = with_rules(lambda rules: None)
    end = tokenizer.eos_token
    closing = tokenizers.processors.TemplateProcessing(["$A", end], special_tokens=[(end, 0)])
    tokenizer.backend_tokenizer.post_processor = closing
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained("model")
    transformers.GenerationConfig(do_sample=True, temperature=0.25).save_pretrained("model")
    ehat.export("model", "out", gguf="f16")
    stated = {key: x.contents() for key, x in gguf.GGUFReader("out/model.gguf").fields.items()}
    assert [stated[f"general.sampling.{key}"] for key in ("temp", "top_k")] == [0.25, 50]
    assert [stated[f"tokenizer.ggml.add_{x}_token"] for x in ("bos", "eos")] == [False, True]
    assert stated["tokenizer.chat_template.tool_use"] == "{{ tools }}"


@needs_llama_cpp
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_llama_cpp_takes_a_whole_word_only_where_the_tokenizer_does(ignore_merges):
    def as_llama_3(rules):
        pattern = rules["pre_tokenizer"]["pretokenizers"][0]["pattern"]
        pattern["Regex"] = pattern["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")
        rules["model"]["vocab"]["zebra"] = len(rules["model"]["vocab"])
        rules["model"]["ignore_merges"] = ignore_merges

    save_llama("llama", **SIZES)
    ids = with_rules(as_llama_3)("zebra 12345").input_ids
    ehat.export("model", "out", gguf="f16")
    assert json.loads(llama_cpp("llama-tokenize", "zebra 12345", "--ids").stdout) == ids


def test_a_run_keeps_the_start_token_and_drops_the_end_token(ehat_says):
    save("mistral")
    (tokenizer := tokenizer_like("mistral")).add_eos_token = True
    tokenizer.save_pretrained("model")
    Path("text.txt").write_text(TEXT)
    files = "--train_file text.txt --validation_file text.txt --max_steps 1 --space full"
    ehat_says(f"train --model_name_or_path model {files} --output_dir .")
    ehat.export("clm", "out")
    served = transformers.AutoTokenizer.from_pretrained("out")("the").input_ids
    assert served == tokenizer("the").input_ids[:-1] and served[0] == tokenizer.bos_token_id
    assert not json.loads(Path("out/tokenizer_config.json").read_text())["add_eos_token"]
