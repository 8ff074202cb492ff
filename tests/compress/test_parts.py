"""The recipe's parts, each against what it should give."""

import copy
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import ehat
from ehat.compressing import distilling, pacing, remembering
from ehat.compressing.lessons import PASSES_AS_IS, Course, Lessons
from ehat.compressing.quality import labelled_quality, unlabelled_quality
from ehat.compressing.racing import Judge, race
from ehat.compressing.shapes import Outline, Shapes
from ehat.models.families import FAMILIES
from ehat.models.refitting import put_back, refitted
from ehat.tasks import metrics
from ehat.tasks.collate import Collator
from ehat.tasks.task import DevSet
from ehat.training.order import Draw
from ehat.training.steps import EagerSteps

from ..support.models import tiny_examples, tiny_model, tiny_tokenizer
from ..support.runs import logged
from .conftest import save_source


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_is_nearer_to_the_source_and_survives_being_put_back(family, in_a_folder):
    _, tokenizer = save_source(family, "")
    model = ehat.SupernetForEmbedding.from_pretrained("model")
    data = [{"input_ids": ids} for ids in tokenizer(in_a_folder)["input_ids"]]
    *batches, held_out = Lessons(data, model, tokenizer, 0).batches(1e6, 600)
    shapes, judge = Shapes(model, True), Judge(model, [held_out])
    outline = Outline((0, 2)[: model.full_subnet.num_layers - 1], shapes.key_heads[-1])
    fit = refitted(model, subnet := shapes.subnet(outline, 32), batches)
    gap = judge.mean_gap(fit, fit.full_subnet)
    assert gap < 0.8 * judge.mean_gap(model, subnet)
    put_back(fit, subnet, supernet := copy.deepcopy(model))
    for own in subnet, shapes.subnet(outline, 64):
        assert judge.mean_gap(supernet, own) == pytest.approx(gap, rel=1e-3)


def test_a_race_finds_the_best_and_drops_clear_losers_early():
    rng, calls = random.Random(0), []

    def gap(runner, _):
        calls.append(runner)
        return runner + rng.gauss(0, 0.1)

    assert race([5, 0.1, 3, 0, float("inf")], gap, 64) == 0
    assert calls.count(3) == calls.count(5) == 4 < calls.count(0.1)


def test_a_variation_keeps_a_pairs_frame():
    tokenizer, model = tiny_tokenizer(), tiny_model()
    pairs = [("a b c", "d e f g h i j k"), ("l m n o p q r s", "t u"), ("v", "")]
    lessons = Lessons([dict(tokenizer(*pair)) for pair in pairs], model, tokenizer, 0)
    found = [lessons.varied(number) for number in range(300)]
    for number, own in enumerate(found):
        plain, ids = lessons[number % 3], own["input_ids"]
        assert [x for x in ids if x < 5] == [x for x in plain["input_ids"] if x < 5]
        assert len(ids) == len(own["token_type_ids"]) <= 14
        assert own["token_type_ids"].count(0) == ids.index(3) + 1
    assert len({tuple(own["input_ids"]) for own in found}) > 100 and found[7] == lessons.varied(7)


@pytest.mark.parametrize("passes", [3, 40])
def test_a_course_repeats_its_batches_and_varies_only_the_passes_that_are_left(passes):
    lessons = Lessons(tiny_examples(50), tiny_model(), tiny_tokenizer(), 0)
    course = Course(lessons, 4, passes, 0)
    batches = [tuple(draw.example for draw in course.draws(step)) for step in range(13 * passes)]
    assert sorted(row for batch in batches[:13] for row in batch) == [*range(50)]
    assert batches[:13] != batches[13:26]
    real = [batch for batch in batches if batch[0] < 50]
    assert {*real} == {*batches[:13]} and len({*batches}) == 13 + len(batches) - len(real)
    assert len(real) / 13 == pytest.approx(min(passes, PASSES_AS_IS), rel=0.2)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("head", ["SequenceClassification", "CausalLM", "MaskedLM"])
def test_kept_answers_spare_the_teacher_and_teach_the_same(head, monkeypatch):
    save_source("gpt2" if head == "CausalLM" else "bert", head)
    observe, counts, losses = EagerSteps.observe, [], []

    def counted(*args):
        counts[-1] += 1
        observe(*args)

    monkeypatch.setattr(EagerSteps, "observe", counted)
    monkeypatch.setattr(pacing._PacedPlan, "learning_rate", lambda *_: 1e-3)
    monkeypatch.setattr(distilling, "_OTHERS", 0)
    for most in 0, 2**30:
        counts.append(0)
        monkeypatch.setattr(remembering, "_MOST_BYTES", most)
        ehat.compress("model", "texts.txt", "small", overwrite=True)
        losses.append([own["train_loss"] for own in logged(Path("small/run"), "train_loss")])
    assert counts[1] == counts[0] / (1 if head == "MaskedLM" else 2) > 0  # whose masks change
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_both_errors_are_those_of_a_paired_difference():
    """Of 400 rows, the source gets all right, and the result all but a tenth."""
    model = tiny_model()
    data = [{"input_ids": [5 + (row % 10 == 0)], "labels": 0} for row in range(400)]
    collate, dev = Collator(model), DevSet(data, metrics.accuracy, {})
    sides = [lambda batch, n=n: torch.eye(2)[n * (batch["input_ids"][:, 0] - 5)] for n in (0, 1)]
    scored = labelled_quality(model, *sides, dev, collate, 64)
    agreed = unlabelled_quality(model, *sides, [collate(data, [])])
    for own in scored, agreed:
        assert (own.source, own.result, own.drop) == pytest.approx((1, 0.9, 0.1))
    assert agreed.error == pytest.approx(np.sqrt(0.1 * 0.9 / 399))
    assert scored.error == pytest.approx(agreed.error, rel=0.3)


def test_training_ends_on_time_when_the_machine_slows_down(monkeypatch):
    now, lengths = [0.0], itertools.chain([1] * 20, itertools.repeat(4))
    monkeypatch.setattr(pacing, "time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def choose(*_):
        now[0] += next(lengths)
        return model.full_subnet

    model, data = tiny_model(), tiny_examples(8)
    config = ehat.TrainingConfig(output_dir="run", max_steps=999, eval_steps=999, logging_steps=1)
    syllabus = pacing.Syllabus(lambda step: [Draw(0, 0, step % 8)], choose)
    pacing.PacedTrainer(100, syllabus, model, config, data, data, space="full").train()
    assert 96 <= now[0] <= 104
    rates = [record["learning_rate"] for record in logged(Path("run"), "learning_rate")]
    assert max(rates) > 0.95 * config.learning_rate > 10 * rates[-1]
