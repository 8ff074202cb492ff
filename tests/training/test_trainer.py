import json

import pytest
import torch

import ehat
from ehat.training.plan import Plan

from ..support.models import NO_DROPOUT, tiny_config, tiny_examples, tiny_model

SPACE = ehat.SearchSpace([24], [2, 4], [20, 40], [1, 3], head_size=6)


def train(folder, model, examples=21, **settings):
    defaults = {"learning_rate": 3e-3, "warmup_steps": 2, "num_epochs": 2, "cpu": True}
    config = ehat.TrainingConfig(output_dir=str(folder), **defaults | settings)
    trainer = ehat.Trainer(
        model, config, tiny_examples(examples), tiny_examples(70, 1), space=SPACE
    )
    return trainer, trainer.train()


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_every_subnet_learns_and_the_run_is_saved(tmp_path, precision):
    model = ehat.SupernetForSequenceClassification(tiny_config())
    trainer, results = train(tmp_path, model, 640, num_epochs=8, mixed_precision=precision)
    assert trainer.evaluate(SPACE.smallest)["loss"] < 0.1
    assert model.training

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert results["best"]["loss"] == min(line["loss"] for line in lines if "loss" in line) < 0.1
    assert json.loads((tmp_path / "results.json").read_text()) == {"format_version": 1, **results}
    assert ehat.SearchSpace.load(tmp_path / "space.json") == SPACE
    last = ehat.SupernetForSequenceClassification.from_pretrained(tmp_path / "last")
    torch.testing.assert_close(last.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (tmp_path / "best" / "model.safetensors").exists()


def test_the_seed_decides_the_run(tmp_path):
    weights = []
    for seed in 1, 1, 2:
        model = tiny_model()
        train(tmp_path, model, seed=seed, overwrite=True)
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


def test_accumulation_equals_one_large_batch(tmp_path):
    whole, pieces = tiny_model(**NO_DROPOUT), tiny_model(**NO_DROPOUT)
    settings = {"max_grad_norm": 0.5, "weight_decay": 0.1, "adam_epsilon": 1e-3}
    train(tmp_path / "a", whole, per_gpu_train_batch_size=12, **settings)
    train(
        tmp_path / "b",
        pieces,
        per_gpu_train_batch_size=4,
        gradient_accumulation_steps=3,
        **settings,
    )
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict())


def test_the_plan():
    config = ehat.TrainingConfig(per_gpu_train_batch_size=4, num_epochs=2.5, warmup_steps=4)
    plans = [Plan(config, ehat.SearchSpace.load("ehat"), 17, rank, 2) for rank in range(2)]
    assert (plans[0].steps_per_epoch, plans[0].steps) == (3, 8)
    rates = [plans[0].learning_rate(step) / 2e-5 for step in range(8)]
    assert rates == pytest.approx([0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25])
    assert len({plan.subnet(step) for plan in plans for step in range(8)}) == 8

    def epoch(steps):
        batches = [batch for step in steps for plan in plans for batch in plan.micro_batches(step)]
        return [index for indices, weight in batches if weight for index in indices]

    assert sorted(epoch(range(3))) == sorted(epoch(range(3, 6))) == list(range(17))
    assert epoch(range(3)) != epoch(range(3, 6))


def test_a_run_is_not_overwritten_unasked(tmp_path):
    train(tmp_path, tiny_model(), num_epochs=1)
    before = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(ehat.InputError, match="already holds a run"):
        train(tmp_path, tiny_model())
    assert (tmp_path / "metrics.jsonl").read_text() == before


def test_a_diverged_run_stops_before_it_saves(tmp_path):
    model = tiny_model()
    torch.nn.init.constant_(model.classifier.bias, torch.inf)
    with pytest.raises(ehat.InputError, match="the training loss is nan at step 1"):
        train(tmp_path, model)
    assert not (tmp_path / "last").exists()
    with pytest.raises(ehat.InputError, match="the validation loss is nan at step 1"):
        train(tmp_path, tiny_model(), max_steps=1, warmup_steps=0, learning_rate=1e30)
    assert not (tmp_path / "last").exists()


def test_overwriting_keeps_the_old_run_until_there_is_a_new_one(tmp_path):
    train(tmp_path, tiny_model())
    weights = (tmp_path / "best" / "model.safetensors").read_bytes()
    for _ in range(2):
        with pytest.raises(ehat.InputError, match="loss is nan"):
            train(tmp_path, tiny_model(), overwrite=True, warmup_steps=0, learning_rate=1e30)
        assert (tmp_path / "replaced-run" / "best" / "model.safetensors").read_bytes() == weights
    train(tmp_path, tiny_model(), overwrite=True)
    assert not (tmp_path / "replaced-run").exists()


def test_own_metrics_and_a_named_space(tmp_path):
    config, data = ehat.TrainingConfig(output_dir=str(tmp_path), num_epochs=1), tiny_examples(4)
    options = {"space": "full", "metrics": lambda logits, labels: {"top": logits.max()}}
    results = ehat.Trainer(tiny_model(), config, data, data, **options).train()
    assert list(results["best"]) == ["step", "epoch", "top", "loss"]


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [1, 30], "labels": 0}, "token id 30 is outside the model's 0 to 29"),
        ({"input_ids": [1], "label": 0}, "lacks the key 'labels'"),
        ({"input_ids": [1], "labels": 2}, "label 2 is outside the model's 0 to 1"),
        ({"input_ids": [1], "labels": 0.5}, "label 0.5 is not a class number"),
    ],
)
def test_bad_examples(tmp_path, example, message):
    config = ehat.TrainingConfig(output_dir=str(tmp_path), cpu=True)
    with pytest.raises(ehat.InputError, match=message):
        ehat.Trainer(tiny_model(), config, [example], [example]).train()
