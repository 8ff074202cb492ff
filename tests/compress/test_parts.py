"""The recipe's parts, each against what it should give."""

import itertools
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import kendalltau
from sklearn.metrics import f1_score

import ehat
from ehat.compression import latency
from ehat.compression.quality import AgreementScorer, LabelledScorer
from ehat.compression.shaping.costs import SublayerCosts
from ehat.compression.shaping.shapes import Shapes
from ehat.compression.shaping.stages import rarest_first
from ehat.data.collate import Collator
from ehat.data.sampling import Draw
from ehat.distillation import written_targets
from ehat.distillation.augmentation import TextAugmentation
from ehat.distillation.transfer_set import PASSES_AS_IS, TransferSampler, TransferSet
from ehat.evaluation import metrics
from ehat.evaluation.dev_set import DevSet
from ehat.pruning.curvature import weights_by_position
from ehat.training import timed_schedule
from ehat.training.steps.eager import EagerSteps

from ..support.models import tiny_examples, tiny_model, tiny_tokenizer
from ..support.runs import logged
from .conftest import save_source


def test_classes_take_turns_from_the_first_row_on():
    assert rarest_first([{0}, {0}, {0}, {0, 2}, {1}, {0}, {1}]) == [0, 3, 4, 1, 6, 2, 5]


def test_a_shape_that_is_part_of_another_within_the_budget_is_not_tried():
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=8, **sizes)
    shapes = Shapes(ehat.SupernetForCausalLM(config), lambda subnet: True)
    costs = SublayerCosts(fixed=0, running=[0, 0], unit=[8, 1])
    # At half the cost, 7 layers can have no wider FFN than 8, and 4 layers can be whole.
    assert shapes.depths_by_heads(costs, 384) == {4: [4, 5, 6, 8], 3: [5, 6, 8], 2: [5, 6, 8]}
    assert shapes.depths_by_heads(costs, 1) == {2: [2]}


def test_examples_are_different_and_none_is_held_out():
    model = tiny_model()
    test = TransferSet([{"input_ids": [5]}], model, Collator(model), 0)
    data = [{"input_ids": [token]} for token in (5, 6, 6, 7, 6)]
    assert sorted(
        row["input_ids"] for row in TransferSet(data, model, Collator(model), 0, [test])
    ) == [
        [6],
        [7],
    ]


def test_rare_tokens_come_early_and_no_row_is_lost():
    model, usual = tiny_model(), [*itertools.product([5, 6, 7], repeat=4)]
    data = [{"input_ids": [*ids]} for ids in (*usual, *([5, rare] for rare in range(8, 18)))]
    examples = TransferSet(data, model, Collator(model), 0).with_new_tokens_early()
    rows = [example["input_ids"] for example in examples]
    assert sorted(rows) == sorted(example["input_ids"] for example in data)
    assert {token for ids in rows[:26] for token in ids} == {*range(5, 18)}
    assert all(len(ids) == 4 for ids in rows[1::2])


def test_written_targets_stay_with_their_rows_when_others_are_held_out(tmp_path, monkeypatch):
    model, data = tiny_model(), [{"input_ids": [5, token]} for token in range(5, 18)]
    monkeypatch.setattr(
        written_targets, "_written", lambda rows, *_: [x["input_ids"] for x in rows]
    )
    examples, file = TransferSet(data, model, Collator(model), 0), tmp_path / "targets.json"
    first = [*written_targets.with_written_targets(examples, model, file, seconds=60)]
    tested = TransferSet([first[0]], model, Collator(model), 0)
    others = TransferSet(data, model, Collator(model), 1, held_out=[tested])
    assert [*written_targets.with_written_targets(others, model, file, seconds=0)] == first[1:]
    assert len(first) == 13 and all(row["labels"] == row["input_ids"] for row in first)


def test_a_variation_keeps_a_pairs_frame():
    tokenizer, model = tiny_tokenizer(), tiny_model()
    pairs = [("a b c", "d e f g h i j k"), ("l m n o p q r s", "t u"), ("v", "")]
    examples = TransferSet([dict(tokenizer(*pair)) for pair in pairs], model, Collator(model), 0)
    augment = TextAugmentation(examples, {*tokenizer.all_special_ids}, seed=0)
    found = [augment(number) for number in range(300)]
    for number, example in enumerate(found):
        plain, ids = examples[number % 3], example["input_ids"]
        assert [x for x in ids if x < 5] == [x for x in plain["input_ids"] if x < 5]
        assert len(ids) == len(example["token_type_ids"]) <= 14
        assert example["token_type_ids"].count(0) == ids.index(3) + 1
    assert len({tuple(example["input_ids"]) for example in found}) > 100 and found[7] == augment(7)


def test_variations_may_have_words_that_no_text_has():
    model, text = tiny_model(), [2, *[7] * 10, 3]
    examples = TransferSet([{"input_ids": text}], model, Collator(model), 0)
    augment = TextAugmentation(examples, {2, 3}, seed=0, vocabulary=range(10, 20))
    found = [augment(number)["input_ids"] for number in range(200)]
    assert {(ids[0], ids[-1]) for ids in found} == {(2, 3)}
    inner = np.concatenate([ids[1:-1] for ids in found])
    assert {*inner} == {7, *range(10, 20)} and (inner != 7).mean() == pytest.approx(0.07, abs=0.02)


def test_unmeasured_tokens_weigh_what_others_at_their_position_do():
    positions = torch.tensor([0, 1, 2, 3, 0, 1])
    measured = torch.tensor([[10.0, 1, 2, 5, 20, 6], [1, 0, 0, 0, 1, 0]])
    guessed = weights_by_position(measured, positions, torch.tensor([0, 2, 4, 900]))
    assert guessed.tolist() == [[15, 3, 5, 5], [1, 0, 0, 0]]


@pytest.mark.parametrize("passes", [3, 40])
def test_a_sampler_repeats_its_batches_and_varies_only_the_passes_that_are_left(passes):
    examples = TransferSet(
        [{"input_ids": [5] * (1 + n % 10) + [6] * (n // 10)} for n in range(50)],
        model := tiny_model(),
        Collator(model),
        0,
    )
    sampler = TransferSampler(examples, size=4, passes=passes, seed=0)
    batches = [tuple(draw.example for draw in sampler.draws(step)) for step in range(13 * passes)]
    assert sorted(row for batch in batches[:13] for row in batch) == [*range(50)]
    assert batches[:13] != batches[13:26]
    real = [batch for batch in batches if batch[0] < 50]
    assert {*real} == {*batches[:13]} and len({*batches}) == 13 + len(batches) - len(real)
    assert len(real) / 13 == pytest.approx(min(passes, PASSES_AS_IS), rel=0.2)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("head", ["SequenceClassification", "CausalLM", "MaskedLM"])
def test_kept_answers_spare_the_teacher_and_teach_the_same(head, monkeypatch):
    save_source("gpt2" if head == "CausalLM" else "bert", head)
    run_teacher, counts, losses = EagerSteps.run_teacher, [], []

    def counted(*args):
        counts[-1] += 1
        run_teacher(*args)

    monkeypatch.setattr(EagerSteps, "run_teacher", counted)
    monkeypatch.setattr(timed_schedule.TimedSchedule, "learning_rate", lambda *_: 1e-3)
    monkeypatch.setattr("ehat.compression.pipeline._FINALISTS", 1)
    for most in 0, 2**30:
        counts.append(0)
        monkeypatch.setattr("ehat.distillation.teacher._MOST_BYTES", most)
        ehat.compress("model", "texts.txt", "small", overwrite=True)
        losses.append([line["train_loss"] for line in logged(Path("small/run"), "train_loss")])
    assert counts[1] == counts[0] / (1 if head == "MaskedLM" else 2) > 0  # whose masks change
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_a_labelled_error_is_that_of_a_paired_difference_and_never_0():
    """Of 400 rows, the source gets all right, and the result all but a tenth."""
    model = tiny_model()
    data = [{"input_ids": [5 + (row % 10 == 0)], "labels": 0} for row in range(400)]
    source, result = (
        lambda batch, n=n: torch.eye(2)[n * (batch["input_ids"][:, 0] - 5)] for n in (0, 1)
    )
    scorer = LabelledScorer(model, source, DevSet(data, metrics.accuracy, {}), Collator(model))
    quality = scorer(result)
    assert (quality.source, quality.result, quality.drop) == pytest.approx((1, 0.9, 0.1))
    assert quality.error == pytest.approx(np.sqrt(0.1 * 0.9 / 399), rel=0.3)
    assert scorer(source).error == 1 / 400


def test_a_lost_rare_class_shows_in_the_score_and_in_a_warning():
    """The source flags 5 of 200 rows, and the result one of those."""
    model = tiny_model()
    data = [{"input_ids": [5 + row // 10] * (1 + row % 10)} for row in range(200)]
    examples = TransferSet(data, model, Collator(model), 0)
    source, result = (
        lambda batch, most=most: torch.eye(2)[(batch["input_ids"].sum(1) <= most).long()]
        for most in (9, 5)
    )
    quality = AgreementScorer(model, source, examples, rows=200)(result)
    sums = np.array([sum(row["input_ids"]) for row in data])
    assert quality.result == pytest.approx(f1_score(sums <= 9, sums <= 5, average="macro"))
    assert quality.result < 0.7 and "keeps only 1 of 5 for LABEL_1" in quality.warnings[0]


def test_a_rerankers_agreement_is_kendalls_within_each_query():
    model, rng = tiny_model(num_labels=1), np.random.default_rng(0)
    theirs = rng.normal(size=(30, 8))
    ours = theirs + rng.normal(size=(30, 8)) + 9 * rng.normal(size=(30, 1))  # whose level may move
    queries = np.repeat(range(30), 8).tolist()
    found = model.agreement.score(theirs.reshape(-1, 1, 1), ours.reshape(-1, 1, 1), queries)
    taus = [kendalltau(scores, other)[0] for scores, other in zip(theirs, ours, strict=True)]
    assert found.result == pytest.approx((1 + np.mean(taus)) / 2)


def test_an_embedders_agreement_is_that_of_its_neighbours():
    """All these vectors are nearly alike, so their cosines to the source's say nothing."""
    model, rng = ehat.SupernetForEmbedding(tiny_model().config), np.random.default_rng(0)
    theirs, ours = 50 + rng.normal(size=(2, 200, 1, 16))
    found = model.agreement.score(theirs, ours)
    assert found.result == pytest.approx(10 / 199, abs=0.03) and "0.999" in found.notes[0]
    assert model.agreement.score(theirs, 3 * theirs).result == 1


@pytest.mark.parametrize(
    ("loads", "threads"), [([0, 3, 2, 0], 4), ([99, 3, 2, 0], 3), ([99] * 4, 1)]
)
def test_threads_leave_busy_cores_alone(loads, threads, monkeypatch):
    monkeypatch.setattr(latency.psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr(latency.psutil, "Process", object)
    torch.set_num_threads(4)
    with latency.on_idle_cores():
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 4


def paced(monkeypatch, seconds, lengths, loss=None):
    """The time at the end of a run whose updates take so long."""
    now = [0.0]
    monkeypatch.setattr(timed_schedule, "time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def draws(step):
        now[0] += next(lengths)
        return [Draw(0, 0, step % 8)]

    model, data = tiny_model(), tiny_examples(8)
    config = ehat.TrainingConfig(output_dir="run", max_steps=999, eval_steps=999, logging_steps=1)
    phase = timed_schedule.Phase(seconds, draws=draws, validates=bool(loss))
    trainer = ehat.Trainer(
        model,
        config,
        data,
        data,
        space="full",
        schedule=partial(timed_schedule.TimedSchedule, phase=phase),
        evaluator=loss and (lambda _: {"loss": loss(now[0])}),
    )
    trainer.train()
    return now[0]


def test_training_ends_on_time_when_the_machine_slows_down(monkeypatch):
    assert 96 <= paced(monkeypatch, 100, itertools.chain([1] * 20, itertools.repeat(4))) <= 104
    rates = [record["learning_rate"] for record in logged(Path("run"), "learning_rate")]
    assert max(rates) > 0.95 * ehat.TrainingConfig.learning_rate > 10 * rates[-1]


def test_a_long_run_saves_often_to_its_very_end(monkeypatch):
    times = []

    def loss(now):
        times.append(now)
        return 1 / (1 + now)

    paced(monkeypatch, 6000, itertools.repeat(60), loss)
    assert max(np.diff(times)) <= 180  # two minutes, and the update in hand


@pytest.mark.parametrize(("gains_until", "end"), [(200, 1000), (math.inf, 3000)])
def test_training_stops_once_more_time_gains_nothing(gains_until, end, monkeypatch):
    def loss(now):
        return 1 / (1 + min(now, gains_until))

    assert paced(monkeypatch, 3000, itertools.repeat(40), loss) == pytest.approx(end, abs=200)
