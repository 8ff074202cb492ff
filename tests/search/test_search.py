import json
import random
import shutil

import pytest

import ehat
from ehat.data.collate import Collator
from ehat.evaluation.evaluator import Evaluator
from ehat.searching.candidates import Candidate, Constraints, pareto_front
from ehat.searching.evolution import EvolutionarySearch
from ehat.searching.settings import Limits, SearchSettings

from ..support.corpora import write_config, write_text
from ..support.generators import tiny_gpt, tiny_gpt_tokenizer, tiny_translator
from ..support.models import tiny_model
from .conftest import SPACE

SMALL = "--population_size 10 --parent_size 4 --mutation_size 5 --crossover_size 5 --evo_iter 3"


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def search(ehat_says, run, clock, tmp_path):
    def call(flags, name="out", status=0):
        return ehat_says(f"search {run} {SMALL} --output_dir {tmp_path / name} {flags}", status)

    return call


@pytest.fixture
def scored(monkeypatch):
    subnets, score = [], Evaluator.__call__
    monkeypatch.setattr(Evaluator, "__call__", lambda self, s: subnets.append(s) or score(self, s))
    return subnets


def explored(model, space, most, **settings):
    """Each gene's value has a random gain."""
    constraints = Constraints(model, length=8, limits=Limits(max_parameters=most))

    def score(subnet):
        loss = -sum(random.Random(repr(gene)).random() for gene in subnet.genes().items())
        return Candidate(subnet, constraints.costs(subnet), {"loss": loss}, (loss, loss))

    candidates = EvolutionarySearch(space, SearchSettings(**settings), constraints, score).run()
    assert len({candidate.subnet for candidate in candidates}) == len(candidates)
    return [candidate for candidate in candidates if constraints.allow(candidate.subnet)]


@pytest.mark.parametrize("seed", range(3))
def test_evolution_beats_random_search_on_an_additive_fitness(seed):
    model = tiny_translator()
    space = model.load_space()
    settings = {"evo_iter": 8, "population_size": 30, "parent_size": 8, "seed": seed}
    settings |= {"mutation_size": 15, "crossover_size": 15}
    evolved, drawn = (
        explored(model, space, 12_000, strategy=s, **settings) for s in ("evolution", "random")
    )
    assert min(candidate.rank for candidate in evolved) < min(candidate.rank for candidate in drawn)
    assert len(evolved) <= len(drawn)


def test_a_limit_that_hardly_any_subnet_meets():
    model = tiny_model(num_hidden_layers=12)
    space = ehat.SearchSpace([12, 24], [1, 2], range(1, 41), [12])
    floor = model.count_parameters(space.smallest)
    assert len(explored(model, space, floor + 200, evo_iter=1, population_size=9)) > 9


def test_hat_s_defaults():
    settings = SearchSettings()
    assert (settings.evo_iter, settings.parent_size, settings.mutation_prob) == (30, 25, 0.3)
    assert settings.budget == 125 + 30 * (50 + 50)


def test_the_winner_is_the_best_that_meets_the_limit_as_measured(
    search, ehat_says, run, clock, scored, tmp_path
):
    ehat_says(f"profile {run} --samples 40 --output {tmp_path}/p.csv")
    clock.slowdown = 1.35  # as for the user of the original, who asked for 200 ms and got 270
    assert "Latency: measured" in search(f"--latency_ms 5 --profile {tmp_path}/p.csv")
    results, best = results_in(tmp_path / "out"), ehat.load_subnet(tmp_path / "out" / "best.json")
    assert results["winner"]["measured"]["latency_ms"] == clock.latency(best) <= 5
    assert len(set(scored)) == len(scored) == results["scored"] == 46
    lines = (tmp_path / "out" / "scores.jsonl").read_text().splitlines()
    losses = {s: json.loads(line)["scores"]["loss"] for s, line in zip(scored, lines, strict=True)}
    assert losses[best] == min(loss for s, loss in losses.items() if clock.latency(s) + 0.01 <= 5)
    evaluated = ehat_says(f"eval {run} --subnet {tmp_path}/out/best.json").splitlines()[0]
    assert json.loads(evaluated)["loss"] == losses[best]


def test_a_winner_timed_in_a_fast_spell_must_also_fit_a_slow_one(search, clock, tmp_path):
    clock.slowdown = 1.2
    search("--latency_ms 5")
    clock.slowdown, expected = 0.8, results_in(tmp_path / "out")["winner"]
    search("--resume --latency_ms 5")
    winner = results_in(tmp_path / "out")["winner"]
    assert winner["subnet"] == expected["subnet"]
    assert winner["measured"]["noise_ms"] == pytest.approx(winner["measured"]["latency_ms"] / 2)


def test_another_limit_needs_no_new_search(search, ehat_says, run, clock, scored, tmp_path):
    search("--latency_ms 6")
    front, count = results_in(tmp_path / "out")["front"], len(scored)
    assert ehat.Subnet(**front[0]["subnet"]).approx_parameters == SPACE.smallest.approx_parameters
    for limit in 2.5, 100:
        ehat_says(f"search {run} --output_dir {tmp_path}/out --resume --latency_ms {limit}")
        fitting = [
            row for row in front if clock.latency(ehat.Subnet(**row["subnet"])) + 0.01 <= limit
        ]
        assert results_in(tmp_path / "out")["winner"]["subnet"] == fitting[-1]["subnet"]
    assert len(scored) == count


def test_a_killed_search_resumes_to_the_same_result(search, ehat_says, run, scored, tmp_path):
    search("--max_parameters 5000", "whole")
    whole, parts = tmp_path / "whole", shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    (parts / "scores.jsonl").write_bytes((whole / "scores.jsonl").read_bytes()[:4000])
    (parts / "search.json").write_text((whole / "search.json").read_text().replace("true", "false"))
    kept = (parts / "scores.jsonl").read_text().count("\n")
    assert "continue it with --resume" in search("--max_parameters 5000", "parts", 2)
    assert "seed was 42, but is now 1" in search("--resume --seed 1", "parts", 2)
    scored.clear()
    ehat_says(f"search {run} --output_dir {parts} --resume")
    assert 0 < len(scored) == results_in(whole)["scored"] - kept
    for name in "scores.jsonl", "results.json":
        assert (parts / name).read_text() == (whole / name).read_text()
    search("--max_parameters 5000 --seed 1 --overwrite", "parts")
    assert (parts / "scores.jsonl").read_text() != (whole / "scores.jsonl").read_text()


def test_a_small_space_is_enumerated_on_batches_made_once(search, tmp_path, monkeypatch):
    batches, collate = [], Collator.__call__
    monkeypatch.setattr(Collator, "__call__", lambda *a: batches.append(a) or collate(*a))
    said = search("--space dynabert --latency_ms 9 --max_flops 1e9 --fitness accuracy")
    results = results_in(tmp_path / "out")
    assert (results["scored"], len(batches)) == (8, 1) and "the whole space was timed" in said
    accuracies = [row["scores"]["accuracy"] for row in results["front"]]
    assert accuracies == sorted(accuracies)


def test_the_front_has_no_dominated_subnet():
    points = [(1, 5), (2, 5), (2, 3), (3, 4), (4, 1), (5, float("inf"))]
    candidates = [Candidate(None, {"flops": x}, {}, (y, y)) for x, y in points]
    assert [candidate.costs["flops"] for candidate in pareto_front(candidates, "flops")] == [
        1,
        2,
        4,
    ]


def test_a_profile_from_another_device_only_predicts(
    search, ehat_says, run, clock, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("ehat.latency.profiler._describe", lambda _: "Raspberry Pi")
        ehat_says(f"profile {run} --samples 40 --threads 4 --output {tmp_path}/p.csv")
    assert "only predicted" in search(f"--latency_ms 5 --profile {tmp_path}/p.csv")
    assert len(clock.timed) == 40 and not results_in(tmp_path / "out")["latency_is_measured"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--latency_ms 1", "the lowest latency of the space is 1.768 ms"),
        ("--latency_ms 1 --profile {p}", "no subnet answers in 1 ms: the lowest latency"),
        ("--max_parameters 10", "no subnet has 10 parameters or fewer: the space's least is 1,"),
        ("--profile {p} --space dynabert", "was made for the space '1638 subnets"),
        ("--profile {p} --batch_size 8", "was made for the batch_size '1', not '8'"),
        ("--profile {p} --backend torch", "was made for the backend"),
        ("--latency_ms 5 --samples 9", "samples is 9, but a predictor needs 30"),
        ("--fitness bleu", "fitness is 'bleu', but the metrics are accuracy, f1, loss"),
        ("--evo_iter 999999999", "more than the limit of 1000000 subnets"),
    ],
)
def test_what_is_refused_before_any_work(search, ehat_says, run, clock, tmp_path, flags, message):
    ehat_says(f"profile {run} --runtime ehat --samples 40 --output {tmp_path}/p.csv")
    assert message in search(flags.format(p=tmp_path / "p.csv"), status=2)
    assert len(clock.timed) <= 41 and not (tmp_path / "out").exists()


def test_hat_s_search_config_and_subnet_file(ehat_says, shared, clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, data = write_config(tmp_path / "space.yml"), write_text(tmp_path / "data")
    ehat_says(f"train --cpu --configs {config} --data {data} --save-dir .")
    evolution = shared("data/hat/configs/iwslt14.de-en/evo_search/iwslt14deen_titanxp.yml")
    command = f"search translation --configs {config} --evo-configs {evolution} --output_dir out"
    latencies = shared("data/hat/latency_dataset/iwslt14deen_gpu_titanxp_all.csv")
    assert "made for another space" in ehat_says(f"{command} --profile {latencies}", 2)
    said = ehat_says(f"{command} --evo-iter 0 --population-size 3 --parent-size 1 --fitness bleu")
    assert "the key lat-norm has no meaning here" in said and "The limit is 200 ms" in said
    written = "out/best.yml", "configs/iwslt14.de-en/subtransformer/iwslt14deen_titanxp@200ms.yml"
    assert {*map(ehat.load_subnet, written)} == {ehat.load_subnet("out/best.json")}
    ehat_says(
        f"train --cpu --configs {config} --data {data} --sub-configs out/best.yml --save-dir alone"
    )


def test_a_gpt_from_profile_to_export(ehat_says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_gpt().save_pretrained("gpt"), tiny_gpt_tokenizer().save_pretrained("gpt")
    (tmp_path / "dev.txt").write_text("abc abd.\n" * 9)
    ehat_says("profile gpt --cpu --space dynabert --repeats 1 --output p.csv")
    flags = "--space dynabert --validation_file dev.txt --profile p.csv --latency_ms 1e6"
    ehat_says(f"search gpt --cpu {flags} --output_dir out")
    assert results_in(tmp_path / "out")["winner"]["measured"]["decoder_ms"] > 0
    assert "within" in ehat_says("export gpt --subnet out/best.json --output_dir small")
