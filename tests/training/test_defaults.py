"""What the commands do where they are told nothing."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import ehat

from ..support.runs import ROOT
from ..support.stock import TEXTS, save_stock

TRAIN = "train --task text --model_name_or_path model --train_file rows.jsonl --output_dir ."


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [f"{text} {'a' * number}" for number in range(10) for text in TEXTS]
    rows = [{"text": text, "label": "ab"["dull" in text]} for text in [*texts, "b " * 150]]
    Path("rows.jsonl").write_text(
        "\n".join(map(json.dumps, [*rows, {"text": "c", "label": "N/A"}]))
    )
    save_stock("model", "bert", None)


def settings():
    return json.loads(Path("text/run.json").read_text())


def test_a_new_head_is_learned_at_full_size_before_the_subnets_are_taught(ehat_says):
    assert "Classes: a, b\n" in ehat_says(f"{TRAIN} --max_steps 6")
    expected = {"sampling": "sandwich", "distill": True, "full_size_steps": 2, "max_grad_norm": 1}
    assert settings().items() >= expected.items()
    ehat_says(f"{TRAIN} --resume --max_steps 9")
    assert settings().items() >= expected.items()
    ehat_says(f"{TRAIN} --max_steps 6 --distill --overwrite")
    assert (settings()["sampling"], settings()["full_size_steps"]) == ("uniform", 0)


def test_the_original_recipe_gets_nothing_added(ehat_says):
    original = f"{TRAIN} --config {ROOT / 'examples/original.yaml'} --space default --max_steps 1"
    assert "recipe adds" not in ehat_says(original)
    usual = vars(ehat.TrainingConfig(output_dir="text", max_steps=1))
    assert {key for key, x in settings().items() if usual.get(key, x) not in (x, ())} == set()


@pytest.mark.usefixtures("clock")
def test_a_run_reads_as_much_as_its_model_and_is_timed_as_it_is_served(ehat_says):
    ehat_says(f"{TRAIN} --max_steps 1")
    ehat_says("export text --output_dir out")
    assert transformers.AutoTokenizer.from_pretrained("out").model_max_length == 200
    ehat_says("profile text --samples 2 --output profile.csv")
    assert ",torch,1,128," in Path("profile.csv").read_text()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_and_sorting_ignore_the_callers_mode(mode):
    options = ehat.RunOptions(task="text", train_file="rows.jsonl")
    with mode():
        done = ehat.train("model", options, ehat.TrainingConfig(output_dir="run", max_steps=3))
        assert ehat.sort(done.path, "sorted", options, sequences=8).exists()
