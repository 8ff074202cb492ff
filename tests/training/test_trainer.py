import json
import sys

import pytest
import torch

import ehat
from ehat.training.recipe import learning_rate_scales

from ..support.models import NO_DROPOUT, tiny_config, tiny_examples, tiny_model
from ..support.runs import SPACE, assert_identical, logged, make_trainer, train, weights_in


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_every_subnet_learns_and_the_run_is_saved(tmp_path, precision):
    model = ehat.SupernetForSequenceClassification(tiny_config())
    trainer = make_trainer(tmp_path, model, 640, num_epochs=8, mixed_precision=precision)
    results = trainer.train()
    assert trainer.evaluate(SPACE.smallest)["loss"] < 0.1
    assert model.training

    assert results["best"]["loss"] == min(line["loss"] for line in logged(tmp_path, "loss")) < 0.1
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


def test_scaled_rates_move_small_and_large_matrices_by_a_like_share(tmp_path):
    model = tiny_model(**NO_DROPOUT)
    query, _, value, _ = model.blocks()[0].weights()[0].matrices
    with torch.no_grad():
        query /= 8
        value *= 2
    before = [x.detach().clone() for x in (query, value)]
    settings = {"max_steps": 1, "warmup_steps": 0, "adam_epsilon": 1e-20, "space": "full"}
    train(tmp_path, model, learning_rate_scales=learning_rate_scales(model), **settings)
    first, second = (
        (x - old).norm() / old.norm() for x, old in zip((query, value), before, strict=True)
    )
    assert first > 0 and 2**-0.5 < first / second < 2**0.5  # Adam's first step is the rate itself


def test_a_run_is_not_overwritten_unasked(tmp_path):
    train(tmp_path, tiny_model(), num_epochs=1)
    before = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(ehat.InputError, match="already holds a run"):
        train(tmp_path, tiny_model())
    assert (tmp_path / "metrics.jsonl").read_text() == before


def test_a_diverged_run_stops_before_it_saves(tmp_path):
    model = tiny_model()
    torch.nn.init.constant_(model.classifier.bias, torch.inf)
    with pytest.raises(ehat.InputError, match="the training loss is nan at step 1,"):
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


def test_custom_metrics_and_a_named_space(tmp_path):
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


def scripted(*values):
    """Metrics that give these (f1, mse) in turn."""
    remaining = iter(values)
    return lambda *_: dict(zip(("f1", "mse"), next(remaining), strict=True))


def test_early_stopping_and_a_best_checkpoint_for_each_metric(tmp_path):
    metrics = scripted((float("nan"), 3), (0.7, 2), (0.7, 1), (0.6, 4), (0.9, 0))
    settings = {"eval_steps": 2, "max_steps": 20, "save_total_limit": 3}
    results = train(
        tmp_path, metrics=metrics, best_metrics=["f1", "mse"], early_stopping_patience=2, **settings
    )
    assert (results["steps"], results["stopped_early"], results["best"]["step"]) == (8, True, 4)
    kept = tmp_path / "checkpoints"
    assert sorted(path.name for path in kept.iterdir()) == ["step-4", "step-6", "step-8"]
    for name, step in ("best", 4), ("best-mse", 6), ("last", 8):
        assert_identical(weights_in(tmp_path, name), weights_in(kept, f"step-{step}"))
    assert not (tmp_path / "best" / "optimizer.safetensors").exists()


def test_the_warm_up_at_full_size_leaves_no_best(tmp_path):
    metrics = scripted((0.9, 0), (0.8, 0), (0.5, 0), (0.6, 0))
    settings = {"eval_steps": 1, "max_steps": 4, "early_stopping_patience": 1}
    assert train(tmp_path, metrics=metrics, full_size_steps=2, **settings)["best"]["step"] == 4


def test_ranking_by_the_largest_and_the_smallest(tmp_path):
    metrics = scripted((0.9, 0), (0.1, 0), (0.8, 0), (0.6, 0))
    best = train(tmp_path, metrics=metrics, eval_smallest=True)["best"]
    assert (best["step"], best["f1"], best["f1_smallest"], best["f1_mean"]) == (2, 0.8, 0.6, 0.7)


def test_an_unknown_metric_costs_no_training(tmp_path):
    with pytest.raises(ehat.InputError, match="names 'f1', but the metrics are loss"):
        train(tmp_path, best_metrics=["f1"])
    assert train(tmp_path, resume=True)["resumed_from_step"] == 1


def test_the_hook_sees_each_whole_save(tmp_path):
    steps = []

    def on_save(folder):
        steps.append(json.loads((folder / "training_state.json").read_text())["step"])

    train(tmp_path, on_save=on_save, save_steps=2, max_steps=5, eval_steps=3)
    assert steps == [2, 3, 4, 5]


def test_several_corpora_and_dev_sets(tmp_path):
    short, long = ([{"input_ids": [5] * n, "labels": 0}] * 20 for n in (2, 7))
    config = ehat.TrainingConfig(output_dir=tmp_path, num_epochs=2, corpus_weights=[3, 1])
    data = {"short": short, "long": long}
    metrics = {"long": lambda logits, labels: {"rows": len(labels)}}
    results = ehat.Trainer(tiny_model(), config, data, data, metrics=metrics).train()
    assert results["seen"] == {
        "short": {"examples": 60, "tokens": 120},
        "long": {"examples": 20, "tokens": 140},
    }
    assert list(results["last"])[2:] == ["loss", "rows_long", "loss_long"]


def test_a_hugging_face_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    for name, kind in ("list", list), ("arrow", datasets.Dataset.from_list):
        config = ehat.TrainingConfig(output_dir=tmp_path / name, max_steps=2, max_tokens=32)
        ehat.Trainer(tiny_model(), config, *[kind(tiny_examples(9))] * 2).train()
    assert_identical(weights_in(tmp_path / "list"), weights_in(tmp_path / "arrow"))
    with pytest.raises(ehat.InputError, match="train_data has no length"):
        ehat.Trainer(tiny_model(), config, iter([]), [])


def test_tensorboard_gets_what_the_log_gets(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, report_to=["tensorboard"])
    scalars = events.EventAccumulator(str(tmp_path / "ehat")).Reload().Scalars("loss")
    assert [s.value for s in scalars] == pytest.approx(
        [r["loss"] for r in logged(tmp_path, "loss")]
    )


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    train(tmp_path, report_to=["wandb"])
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train_loss" in record.read_bytes()


def test_a_missing_tracker_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ehat.InputError, match="pip install wandb"):
        train(tmp_path, report_to=["wandb"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 1.5}, "max_steps takes int, not 1.5"),
        ({"warmup_ratio": 2}, "warmup_ratio must be at most 1"),
        ({"report_to": "mlflow"}, "report_to must be one of tensorboard, wandb"),
        ({"corpus_weights": [1, 2]}, "there are 2 corpus_weights for the corpora train"),
        ({"max_tokens": 7}, "max_tokens is 7, but an example has 8 tokens"),
        ({"full_size_steps": 2}, "none of the run's 2 updates would train a subnet"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(ehat.InputError, match=message):
        train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
