"""The commands as functions, on folders and on models in memory."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat.settings import given

from .support.models import tiny_config
from .support.runs import assert_identical, weights_in
from .support.stock import TEXTS, save_stock

DATA = {"train_file": "rows.jsonl", "validation_file": "rows.jsonl", "text_columns": "text"}
OPTIONS = ehat.RunOptions(task="text", cpu=True, **DATA)
FLAGS = "--task text --cpu " + " ".join(f"--{key} {value}" for key, value in DATA.items())
SPACE = ehat.SearchSpace([16], [1, 2], [8, 24], [1], head_size=8)


@pytest.fixture(autouse=True)
def stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ({"text": text, "label": "ab"[i % 2]} for i, text in enumerate(TEXTS))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return save_stock("model", "bert", "SequenceClassification", id2label={0: "a", 1: "b"})


def config(folder, **changes):
    return ehat.TrainingConfig(output_dir=folder, **{"max_steps": 2, "warmup_steps": 0} | changes)


def test_a_function_trains_as_the_command_does_and_leaves_the_model_alone(stock, ehat_says):
    before = {name: x.clone() for name, x in stock[0].state_dict().items()}
    done = ehat.train(stock, OPTIONS, config("mine"))
    ehat_says(f"train {FLAGS} --model_name_or_path model --max_steps 2 --warmup_steps 0")
    assert_identical(weights_in(done.path), weights_in("checkpoints/text"))
    assert_identical(dict(stock[0].state_dict()), before)
    (scored,) = ehat.evaluate(done.path)
    assert done.steps == 2 and done.scores.items() >= scored.scores.items()


def test_a_resumed_run_keeps_what_is_not_given_again(stock):
    ehat.train(stock, OPTIONS, config("run", learning_rate=0.01))
    again = ehat.TrainingConfig(output_dir="run", resume=True, max_steps=3)
    assert ehat.train(None, ehat.RunOptions(), again).steps == 3
    assert json.loads(Path("run/run.json").read_text())["learning_rate"] == 0.01
    with pytest.raises(ehat.InputError, match=r"learning_rate was 0\.01, but is now 2e-05"):
        ehat.train(None, ehat.RunOptions(), config("run", resume=True, learning_rate=2e-5))


def test_a_teacher_in_memory_must_be_passed_again(stock):
    ehat.train("model", OPTIONS, config("run"), teacher=stock)
    again = config("run", resume=True, max_steps=3)
    with pytest.raises(ehat.InputError, match="one in memory; pass it again"):
        ehat.train("model", OPTIONS, again)
    assert ehat.train("model", OPTIONS, again, teacher=stock).steps == 3


def test_from_a_supernet_in_memory_to_an_export(stock, clock, capsys):
    model = ehat.SupernetForSequenceClassification.from_pretrained("model").train()
    with torch.no_grad():
        model.classifier.bias += 1  # so that it is no longer the folder's
    options = replace(OPTIONS, space=SPACE)
    timed = ehat.profile(model, "profile.csv", options)
    assert set(timed.timings) == set(SPACE)
    limit = sorted(timing.latency_ms for timing in timed.timings.values())[-1] * 2
    limits = ehat.Limits(latency_ms=limit)
    winner = ehat.search(model, "search", options, limits, profile=timed.path)
    results = ehat.evaluate(model, options, subnets=list(SPACE))
    assert winner.scores["loss"] == min(result.scores["loss"] for result in results)
    assert winner.measured_ms <= limit
    assert ehat.search(model, "search", resume=True).subnet == winner.subnet

    done = ehat.export(model, "small", options, subnet=winner.subnet)
    assert model.training and done.parameters == model.count_parameters(winner.subnet)
    batch = stock[1](TEXTS, padding=True, return_tensors="pt")
    probabilities = model.eval()(**batch, subnet=winner.subnet).logits.softmax(1).amax(1)
    got = [row["probability"] for row in ehat.predict(done.path, "rows.jsonl")]
    assert got == pytest.approx(probabilities.tolist(), abs=1e-5)
    assert capsys.readouterr().out == ""


def test_notices_go_to_the_logger(caplog):
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text() + '\n{"text": "c", "label": "?"}')
    with caplog.at_level(logging.WARNING, "ehat"):
        ehat.evaluate("model", OPTIONS)
    assert "left out 1 rows whose label is '?'" in caplog.text


def test_what_cannot_be_a_source_is_refused(stock):
    with pytest.raises(ehat.InputError, match="a Linear is no path"):
        ehat.evaluate(torch.nn.Linear(1, 1), OPTIONS)
    new = transformers.BertForSequenceClassification(tiny_config())
    with pytest.raises(ehat.InputError, match=r"pass \(model, tokenizer\)"):
        ehat.evaluate(new, OPTIONS)
    with pytest.raises(ehat.InputError, match="name the task"):
        ehat.train(None, ehat.RunOptions(**DATA))


def test_options_know_what_they_were_given():
    first, second = ehat.RunOptions(cpu=False, space=None), ehat.TrainingConfig(resume=True)
    assert given(first, second, None) == {"cpu": False, "resume": "last"}
    partial = ehat.TrainingConfig.of({"random_subnets": 0}, whole=False)
    assert given(partial) == {"random_subnets": 0}
    with pytest.raises(ehat.InputError, match="space takes str"):
        ehat.RunOptions(space=3)
