"""Faults of the research scripts that `ehat train` replaces. Others have their tests elsewhere:
position 0, token types and extracted subnets in tests/models, resuming in test_survival.py, padded
evaluation and rival writers in test_ranks.py."""

import pytest
import torch
from sklearn.metrics import f1_score

import ehat
from ehat.data.collate import Collator
from ehat.evaluation import metrics
from ehat.training.schedule import Schedule

from ..support.models import examples_for, tiny_batch, tiny_model
from ..support.runs import SPACE, assert_identical, make_trainer, train, weights_in


def test_subnets_differ_by_epoch_and_by_seed():
    def subnets(seed, epoch):
        config = ehat.TrainingConfig(seed=seed)
        schedule = Schedule(config, ehat.SearchSpace.load("ehat"), {"": range(320)}, 0, 1)
        return {schedule.subnets(10 * epoch + step)[0] for step in range(10)}

    assert len(subnets(1, 0) | subnets(1, 1) | subnets(2, 0)) == 30


def test_token_types_reach_the_model(tmp_path):
    data = [{"input_ids": [5, 6], "token_type_ids": [0, i % 2], "labels": i % 2} for i in range(64)]
    config = ehat.TrainingConfig(
        output_dir=tmp_path, learning_rate=0.01, warmup_steps=0, max_steps=40
    )
    trainer = ehat.Trainer(tiny_model(), config, data, data, space="full", metrics=metrics.accuracy)
    assert trainer.train()["best"]["accuracy"] == 1


def test_choosing_a_subnet_leaves_dropout_off():
    model = tiny_model()
    model.set_sample_config(SPACE.smallest)
    assert torch.equal(model(**tiny_batch()).logits, model(**tiny_batch()).logits)


def test_dropout_is_off_in_evaluation_and_on_again_after_it(tmp_path):
    model, modes = tiny_model(), []
    model.register_forward_pre_hook(
        lambda m, _: modes.append((m.training, torch.is_grad_enabled()))
    )
    train(tmp_path, model)
    assert modes == [(True, True), (False, False), (False, False)] * 2


def test_accumulation_drops_no_batch_and_shortens_the_schedule(tmp_path):
    settings = {"per_gpu_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = make_trainer(tmp_path, **settings)
    results = trainer.train()
    assert (results["steps"], results["seen"]["train"]["examples"]) == (6, 42)
    assert trainer._schedule.learning_rate(5) == pytest.approx(3e-3 / 4)


def test_f1_is_binary_and_over_the_whole_set(tmp_path):
    model = tiny_model()
    batch = Collator(model)(examples_for("classes", 70, 1), [])
    with torch.no_grad():
        model.classifier.bias[1] -= model(**batch).logits.diff().median() + 1e-3
    trainer = make_trainer(
        tmp_path, model, metrics=metrics.accuracy_and_f1, per_gpu_eval_batch_size=9
    )
    out = model(**batch)
    scores, guesses = trainer.evaluate(), out.logits.argmax(1)
    assert scores["f1"] == f1_score(batch["labels"], guesses)
    assert scores["f1"] != f1_score(batch["labels"], guesses, average="macro")
    assert scores["loss"] == pytest.approx(out.loss.item())


@pytest.mark.parametrize(
    ("labels", "metric", "name"),
    [
        (1, metrics.correlations, "pearson"),
        (2, metrics.matthews_correlation, "matthews_correlation"),
    ],
)
def test_early_stopping_without_accuracy(tmp_path, labels, metric, name):
    settings = {"learning_rate": 0, "num_epochs": 9, "early_stopping_patience": 2}
    results = train(tmp_path, tiny_model(num_labels=labels), metrics=metric, **settings)
    assert (results["metric"], results["steps"]) == (name, 3)


def test_nothing_carries_over_between_fine_tuned_subnets(tmp_path):
    rows = []
    for name, subnets in ("second", [SPACE.largest, SPACE.smallest]), ("only", [SPACE.smallest]):
        trainer = make_trainer(tmp_path / name, early_stopping_patience=1)
        trainer.train()
        rows.append(
            trainer.compare_subnets(subnets, untrained=tiny_model(), epochs=3)["subnets"][-1]
        )
    assert rows[0] == rows[1]
    assert len({rows[0][column] for column in ("inherited", "finetuned", "standalone")}) == 3


def test_weight_decay_reaches_matrices_but_not_norms(tmp_path):
    for decay in 0, 10:
        train(tmp_path / str(decay), weight_decay=decay, warmup_steps=0, max_steps=1)
    plain, decayed, start = weights_in(tmp_path / "0"), weights_in(tmp_path / "10"), tiny_model()
    change = plain["classifier.weight"] - decayed["classifier.weight"]
    torch.testing.assert_close(change, 3e-3 * 10 * start.classifier.weight.detach())
    assert_identical(*(weights["bert.embeddings.LayerNorm.weight"] for weights in (plain, decayed)))
