"""`ehat generate`, and `ehat train --task clm`."""

import io
import json
import math

import pytest
import torch
import transformers

import ehat
from ehat.cli import main

from ..support.corpora import write_config, write_text
from ..support.generators import randomised, tiny_gpt, tiny_gpt_tokenizer
from ..support.models import tiny_model, tiny_tokenizer


@pytest.fixture
def gpt(tmp_path):
    tiny_gpt_tokenizer().save_pretrained(tmp_path / "gpt")
    tiny_gpt().save_pretrained(tmp_path / "gpt")
    return tmp_path / "gpt"


@pytest.fixture
def translator(tmp_path):
    config = write_config(tmp_path / "config.yml", **{"max-source-positions": 15})
    flags = f"--config {config} --data {write_text(tmp_path / 'text')} --save-dir {tmp_path}"
    assert main(["train", "--cpu", *flags.split()]) == 0
    best = tmp_path / "translation" / "best"
    model = randomised(ehat.SupernetForTranslation.from_pretrained(best))
    for layer in model.decoder.layers:  # so that the source shows in the result
        layer.encoder_attn.out_proj.weight.data *= 20
    model.save_pretrained(best)
    return best


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(model, content, *flags, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        capsys.readouterr()
        assert main(["generate", str(model), "--cpu", "--max_new_tokens=6", *flags]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", ["gpt", "translator"])
def test_one_result_for_each_line_in_order(request, generate, kind):
    model = request.getfixturevalue(kind)
    lines = [b"drei eins vier", b"", b"zwei", b"eins " * 20, b"vier\xe2\x80\xa8 drei", b"eins"]
    content = b"\xef\xbb\xbf" + b"\r\n".join(lines)
    said = generate(model, content, "--per_gpu_eval_batch_size=2", "--subnet=smallest", status=1)
    assert "line 4 has" in said.err and "the model takes 15" in said.err
    alone = [
        generate(model, line + b"\n", "--subnet=smallest", status=int(len(line) > 50)).out
        for line in lines
    ]
    assert said.out.splitlines(keepends=True) == alone and len(set(alone)) > 2
    assert alone[3] == "\n" and (alone[1] == "\n") == (kind == "translator")


def test_line_breaks_in_a_result_are_escaped(gpt, generate):
    flags = "--do_sample", "--temperature=5"
    lines = generate(gpt, b"a\n" * 50, *flags).out.splitlines()
    records = list(map(json.loads, generate(gpt, b"a\n" * 50, *flags, "--json").out.splitlines()))
    assert lines == [record["output"].replace("\n", "\\n") for record in records]
    assert len(lines) == 50 and any("\n" in record["output"] for record in records)
    assert generate(gpt, b"a\n" * 50, *flags, "--seed=1").out.splitlines() != lines


def test_bad_input_leaves_an_old_output_whole(gpt, generate, tmp_path):
    (source := tmp_path / "in.txt").write_bytes(b"a\n\xff\n")
    (output := tmp_path / "out.txt").write_text("old")
    assert "UTF-8" in generate(gpt, b"", f"--input={source}", f"--output={output}", status=2).err
    assert output.read_text() == "old"
    assert "standard input is not UTF-8" in generate(gpt, b"\xff", status=2).err
    assert "CR alone" in generate(gpt, b"a\rb\r", status=2).err


def test_an_encoder_generates_nothing(generate, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path), tiny_model().save_pretrained(tmp_path)
    assert "generates no text" in generate(tmp_path, b"a\n", "--task=mrpc", status=2).err


def test_pretraining_mixes_corpora_and_reports_hugging_face_s_perplexity(gpt, tmp_path):
    texts = {"first": "abc abd.\n" * 400, "second": "xyz.\n" * 400, "dev": "abc xyz.\n" * 5}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    flags = f"--train_file {tmp_path}/first {tmp_path}/second --corpus_weights 1 3 --num_epochs 1"
    flags += f" --validation_file {tmp_path}/dev --model_name_or_path {gpt} --output_dir {tmp_path}"
    assert main(["train", "--task=clm", "--cpu", *flags.split()]) == 0
    results = json.loads((tmp_path / "clm" / "results.json").read_text())
    assert results["seen"]["second"]["examples"] == pytest.approx(0.75 * 350, abs=1)

    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "clm" / "best")
    blocks = torch.tensor([tiny_gpt_tokenizer()(texts["dev"])["input_ids"]]).split(16, 1)
    total = sum(stock(ids, labels=ids).loss.item() * (ids.size(1) - 1) for ids in blocks)
    assert results["best"]["perplexity"] == pytest.approx(math.exp(total / (45 - 3)), rel=1e-5)


SQUAD = {"context": "ab cd", "qas": [{"id": "1", "question": "x", "answers": []}]}
SQUAD["qas"][0]["answers"].append({"text": "cd", "answer_start": 3})
PAIR = '<pair entailment="{}" similarity="{}" id="1"><t>{}</t><h>b</h></pair>'
PAIRS = f"<c>{PAIR.format('None', 1, 'a')}{PAIR.format('Entailment', 5, 'b')}</c>"


@pytest.mark.parametrize(
    ("task", "name", "content", "metric", "perfect"),
    [
        ("sst2", "data.tsv", "sentence\tlabel\na b\t0\nc b\t1\n", "accuracy", 1),
        ("assin2", "data.xml", PAIRS, "accuracy", 1),
        ("squad", "data.json", json.dumps({"data": [{"paragraphs": [SQUAD]}]}), "f1", 100),
    ],
)
def test_a_gpt_learns_the_encoders_tasks(gpt, tmp_path, task, name, content, metric, perfect):
    (file := tmp_path / name).write_text(content)
    flags = f"--task {task} --train_file {file} --validation_file {file} --model_name_or_path {gpt}"
    flags += " --max_steps 40 --eval_steps 40 --warmup_steps 0 --learning_rate 0.01 --space full"
    assert main(["train", "--cpu", f"--output_dir={tmp_path}", *flags.split()]) == 0
    assert json.loads((tmp_path / task / "results.json").read_text())["best"][metric] == perfect
    assert main(["predict", str(tmp_path / task), "--cpu", f"--input={file}"]) == 0
