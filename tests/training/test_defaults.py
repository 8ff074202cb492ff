"""What the commands do where they are told nothing."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat.training import recipe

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


@pytest.mark.parametrize(("asked", "precision"), [({}, "bf16"), ({"fp16": True}, None)])
def test_a_gpu_trains_in_bf16_unless_told_otherwise(monkeypatch, asked, precision):
    for name in "uses_gpu", "has_bf16":
        monkeypatch.setattr(recipe, name, lambda _: True)
    model = ehat.SupernetForSequenceClassification.from_pretrained("model")
    facts = {"ranks": 1, "is_pretrained": True, "knows_the_task": True, "is_sorted": False}
    corpora = {"long": [{"input_ids": [5] * 2048}] * 9}
    chosen = recipe.with_recipe(asked, model, model.load_space(), corpora, **facts)
    assert (chosen.get("mixed_precision"), chosen["per_gpu_train_batch_size"]) == (precision, 4)


@pytest.mark.usefixtures("clock")
def test_a_profile_and_a_search_of_the_released_default_space_go_on(ehat_says):
    save_stock("classifier", "bert", "SequenceClassification", num_hidden_layers=4)
    space = ehat.SupernetForSequenceClassification.from_pretrained("classifier").load_space()
    assert space.smallest.layers == (0, 3)
    replace(space, layer_order=None).save("released.json")
    ehat_says("profile classifier --space released.json --samples 30 --output profile.csv")
    ehat_says("profile classifier --samples 32 --output profile.csv")
    search = "search classifier --validation_file rows.jsonl --labels a b --output_dir search"
    ehat_says(f"{search} --profile profile.csv --evo_iter 0 --population_size 2 --parent_size 1")
    ehat_says(f"{search} --resume --latency_ms 1000")
