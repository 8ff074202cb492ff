import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ehat
from ehat.data.options import DataOptions
from ehat.tasks import load_task

from ..support.corpora import binarise, write_config, write_text
from ..support.generators import PRE_NORM, tiny_gpt, tiny_gpt_tokenizer, tiny_translator
from ..support.models import HEADS, tiny_model, tiny_tokenizer

TASKS = {"classes": "mrpc", "both": "assin2", "spans": "squad", "mlm": "mlm", "next": "clm"}
SPACES = [
    ehat.SearchSpace([12, 18], [1, 2, 3], [7, 40], [2, 3]),
    ehat.SearchSpace([20, 24], [1, 3], [9, 33], [2, 3], head_size=6),
]
ALL_TO_ONNX = "EHAT_ONNX_ALL" in os.environ
UNIFORM = ehat.Subnet(18, [3, 3], [7, 7], layers=[1, 2])


def saved(folder, family, head):
    if family == "hat":
        model = tiny_translator(**head)
        folder.mkdir()
        for side in "source", "target":
            tokens = ["a", "b", *(f"w{number}@@" for number in range(24))]
            (folder / f"dict.{side}.txt").write_text("".join(f"{token} 1\n" for token in tokens))
    elif family.startswith("gpt"):
        model = tiny_gpt(family, HEADS.get(head, ehat.SupernetForCausalLM))
        tiny_gpt_tokenizer().save_pretrained(folder)
    else:
        model = tiny_model(HEADS[head], family=family)
        tiny_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return model, "translation" if family == "hat" else TASKS[head]


@torch.no_grad()
def store_expected(model, subnet, task, source, folder):
    batch = model.example_inputs(4, 9)
    batch["attention_mask"][1:, 4:] = 0
    stored = batch | dict(model(**batch, subnet=subnet))
    is_per_token = task in ("squad", "mlm", "clm")
    stored["real"] = (
        batch["attention_mask"] != 0 if is_per_token else torch.ones(4, dtype=torch.bool)
    )
    if task in ("clm", "translation"):
        beams = 3 if task == "translation" else 1
        prompt = batch["input_ids"][:1]
        stored["generated"] = model.generate(
            prompt, subnet=subnet, max_new_tokens=6, num_beams=beams
        )
    tokenizer = load_task(task, DataOptions(), 16).load_trained(str(source), None).tokenizer
    translates = task == "translation"
    ids = tokenizer.source.encode(["a b"])[0] if translates else tokenizer("a b")["input_ids"]
    stored = {name: x.clone() for name, x in (stored | {"tokens": torch.tensor(ids)}).items()}
    save_file(stored, f"{folder}.safetensors")


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("bert", ["classes", "both", "spans", "mlm"]),
        ("roberta", ["both", "mlm", "classes"]),
        ("distilbert", ["both", "classes", "spans", "mlm"]),
        ("gpt2", ["next", "both", "spans"]),
        ("gpt_neo", ["next", "classes"]),
        (
            "hat",
            [
                {},
                {"share_all_embeddings": True, **PRE_NORM},
                {"share_decoder_input_output_embed": True},
            ],
        ),
    ],
)
def test_random_subnets_match_in_a_process_without_ehat(ehat_says, tmp_path, family, heads):
    """Only one subnet goes to ONNX, which takes seconds. EHAT_ONNX_ALL=1 sends them all."""
    pytest.importorskip("onnxscript")
    jobs, rng = [], random.Random(0)
    for number, head in enumerate(heads):
        model, task = saved(source := tmp_path / str(number), family, head)
        spaces = [model.load_space()] * 2 if family == "hat" else rng.sample(SPACES, 2)
        subnets = [space.sample(rng) for space in spaces] + ([] if family == "hat" else [UNIFORM])
        for subnet in subnets:
            subnet.save(file := tmp_path / "subnet.json")
            folder = tmp_path / f"export{len(jobs)}"
            flags = f"--task {task} --subnet {file} --onnx {not jobs or ALL_TO_ONNX}"
            said = ehat_says(f"export {source} {flags} --output_dir {folder}")
            has_custom_head = head == "both" or (head == "classes" and family.startswith("gpt"))
            assert ("trust_remote_code" in said) == (subnet is not UNIFORM or has_custom_head)
            size = (folder / "model.safetensors").stat().st_size
            overhead = size - 4 * model.count_parameters(subnet)
            assert 0 < overhead < 120 * len(model.state_dict())
            store_expected(model, subnet, task, source, folder)
            jobs.append([str(folder), re.search(r"transformers\.(\w+)", said)[1]])
    program = Path(__file__).with_name("without_ehat.py")
    cache = {"HF_MODULES_CACHE": str(tmp_path)}
    command = [sys.executable, "-I", program, json.dumps(jobs)]
    done = subprocess.run(command, env=os.environ | cache, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr[-3000:]


def test_a_stock_class_refuses_an_export_with_other_heads(ehat_says, tmp_path):
    saved(tmp_path / "model", "bert", "classes")
    ehat.Subnet(24, [2, 4], [40, 40]).save(file := tmp_path / "subnet.json")
    ehat_says(f"export {tmp_path}/model --task mrpc --subnet {file} --output_dir {tmp_path}/out")
    with pytest.raises(ValueError, match="not a multiple of the number of attention heads"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("prepare", [write_text, lambda folder: binarise(write_text(folder))])
def test_ehat_s_commands_and_the_tokenizer_serve_an_export(ehat_says, tmp_path, prepare):
    config, source, out = write_config(tmp_path / "hat.yml"), tmp_path / "in.txt", tmp_path / "out"
    ehat_says(f"train --config {config} --data {prepare(tmp_path / 'data')} --save-dir {tmp_path}")
    ehat_says(f"export {tmp_path}/translation --subnet smallest --output_dir {out}")
    source.write_text("eins fünf\n", "utf-8")
    runs = f"{tmp_path}/translation --subnet smallest", out
    first, second = (ehat_says(f"generate {run} --input {source}").splitlines()[0] for run in runs)
    assert first == second
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer("eins fünf")["input_ids"]
    assert ids[-1] == 2 and tokenizer.decode(ids, skip_special_tokens=True) == "eins fünf"


def test_labels_come_along_and_nothing_is_replaced_unasked(ehat_says, tmp_path):
    saved(source := tmp_path / "model", "bert", "classes")
    command, out = f"export {source} --task rte --subnet smallest --output_dir", tmp_path / "out"
    ehat_says(f"{command} {out}")
    assert json.loads((out / "config.json").read_text())["id2label"]["1"] == "not_entailment"
    assert "pass --overwrite" in ehat_says(f"{command} {out}", 2)
    assert "holds a supernet" in ehat_says(f"{command} {source} --overwrite", 2)
    ehat_says(f"{command} {out} --overwrite --subnet largest")
    assert not any(out.glob("*.py"))


def test_an_export_that_differs_is_not_written(ehat_says, tmp_path, monkeypatch):
    saved(tmp_path / "model", "bert", "classes")
    extract = ehat.SupernetForSequenceClassification.extract

    def losing_a_norm(self, subnet, shares_embedding):
        small = extract(self, subnet, shares_embedding)
        small.bert.embeddings["LayerNorm"].weight.data.fill_(1)
        return small

    monkeypatch.setattr(ehat.SupernetForSequenceClassification, "extract", losing_a_norm)
    said = ehat_says(f"export {tmp_path}/model --task mrpc --output_dir {tmp_path}/out", 2)
    assert "differ from the supernet's" in said and not any(tmp_path.glob("out/*"))
