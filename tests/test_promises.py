"""Programs and files from earlier releases keep working. What is in stored/ is only added to."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

import ehat
import ehat_kernels
from ehat.storage.files import FORMAT_VERSION

from .support.pins import pins_of
from .support.promises import API_PAGE, MODELS, STORED, arguments_of, documented_names, logits_of


def released(name):
    return yaml.safe_load((STORED / f"{name}.yaml").read_text())


def test_every_released_name_keeps_its_arguments_and_their_order():
    for name, stored in released("names").items():
        old, new = stored.split(), arguments_of(name)
        in_order = [argument for argument in old if argument[0] not in "*-"]
        assert new[: len(in_order)] == in_order and set(old) <= set(new), name


def test_every_public_name_is_documented_and_recorded():
    assert {*ehat.__all__, *ehat_kernels.__all__} <= {*re.findall(r"`(\w+)[`(]", API_PAGE)}
    assert {*documented_names()} <= released("names").keys()


@pytest.mark.parametrize(("name", "stored"), released("models").items(), ids=released("models"))
def test_a_seed_gives_the_released_model(name, stored):
    """Searches hash the parameters in order, and optimizers are stored by their names."""
    today = pins_of(name)
    assert today["exact"] == stored["exact"]
    assert today["close"] == pytest.approx(stored["close"], rel=1e-4, abs=1e-4)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def samples(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED / f"v{request.param}", tmp_path / "copy"))
    return folder


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_logits(samples, name):
    assert logits_of(samples, name) == pytest.approx(read("logits.json")[name], abs=1e-5)


def test_subnets_and_spaces(samples):
    assert ehat.load_subnet("subnet.json") == ehat.Subnet(8, [1, 2], [4, 8], head_sizes=[4, 4])
    space = ehat.SearchSpace.load("space.json")
    assert space == ehat.SearchSpace([8], [1, 2], [4, 8], [1], head_size=4)
    assert ehat.load_subnet("search/best.json") in set(space)
    assert ehat.SearchSpace.load("translation/space.json").smallest.encoder_width == 4


@pytest.mark.parametrize("run", ["text", "clm", "translation"])
def test_a_run_knows_its_data_and_gets_its_score(samples, ehat_says, run):
    ehat_says(f"eval {run} --cpu --output scores.jsonl")
    expected = read(f"{run}/results.json")["best"]["loss"]
    assert read("scores.jsonl")["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_resumes(samples, ehat_says):
    ehat_says("train --task text --output_dir . --resume --max_steps 3 --cpu")
    results = read("text/results.json")
    assert (results["resumed_from_step"], results["steps"]) == (2, 3)


def test_a_profile_serves_a_new_search_and_a_search_a_new_limit(samples, ehat_says):
    scores = Path("search/scores.jsonl").read_text()
    ehat_says("search text --cpu --output_dir search --resume --latency_ms 100000")
    ehat_says("search text --cpu --output_dir new --profile profile.csv --latency_ms 100000")
    assert Path("search/scores.jsonl").read_text() == scores
    assert read("new/best.json") == read("search/best.json")


def test_an_export_knows_its_task_and_labels(samples, ehat_says):
    ehat_says("predict export --cpu --input table.csv --output exported.jsonl")
    ehat_says("predict text --cpu --subnet subnet.json --input table.csv --output whole.jsonl")
    exported, whole = (
        [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        for name in ("exported", "whole")
    )
    assert len(whole) == 4 and exported == [pytest.approx(row) for row in whole]


@pytest.mark.usefixtures("clock")
def test_a_compression_serves_another_target_without_training(samples, ehat_says, monkeypatch):
    monkeypatch.chdir("compression")
    said = ehat_says("compress model --data texts.txt --output_dir small --speedup 1.1 --length 9")
    assert "Distilling" not in said and "Split the" not in said
    assert Path("small/1.1x-length9/model.safetensors").exists()
    command = "compress model --data texts.txt --output_dir small --speedup 1.2"
    assert "differs in seed" in ehat_says(f"{command} --seed 1", 2)
    Path("texts.txt").write_text(Path("texts.txt").read_text() + "one more\n")
    assert "differs in data" in ehat_says(command, 2)
