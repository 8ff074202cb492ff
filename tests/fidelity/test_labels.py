"""A trained head keeps its ids, in training, in scoring and as a teacher."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ehat.data.options import DataOptions
from ehat.tasks import load_task

from ..support.stock import save_stock, stock_tokenizer

ROWS = "--task text --text_columns text --validation_file rows.csv"
STILL = f"train {ROWS} --train_file rows.csv --learning_rate 0 --max_steps 1 --space full"


def fine_tuned(names, family="bert", **changes):
    """A classifier, and rows on which it is always right if its outputs mean `names`."""
    model, tokenizer = save_stock("model", family, "SequenceClassification", **changes)
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefghij", k=4)) for _ in range(40)]
    logits = model(**tokenizer(texts, return_tensors="pt")).logits
    if family == "bert":  # so that every class occurs
        model.classifier.bias -= logits.mean(0)
        logits -= logits.mean(0)
        model.save_pretrained("model")
    rows = (f"{t},{names[int(n)]}\n" for t, n in zip(texts, logits.argmax(1), strict=True))
    Path("rows.csv").write_text("text,label\n" + "".join(rows))
    return model


def stored(name):
    return json.loads(Path("checkpoints/text", name).read_text())


@pytest.mark.parametrize(
    ("outputs", "classes", "kept"),
    [
        (["positive", "negative"], ["positive", "negative"], ["positive", "negative"]),
        (["POSITIVE", "NEGATIVE"], ["positive", "negative"], ["POSITIVE", "NEGATIVE"]),
        (["LABEL_0", "LABEL_1"], ["positive", "negative"], ["positive", "negative"]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["c", "a", "b"], ["c", "a", "b"]),
        (["good", "bad"], ["0", "1"], ["0", "1"]),
    ],
)
def test_training_keeps_each_outputs_id(ehat_says, records, outputs, classes, kept):
    model = fine_tuned(classes, id2label=dict(enumerate(outputs)))
    said = ehat_says(f"{STILL} --model_name_or_path model")
    assert ("by the answers of model" in said) == outputs[0].startswith("LABEL")
    assert list(stored("best/config.json")["id2label"].values()) == kept
    weights = load_file("checkpoints/text/best/model.safetensors")
    assert torch.equal(weights["classifier.weight"], model.classifier.weight)
    assert stored("results.json")["best"]["accuracy"] == 1
    assert records("eval checkpoints/text")[0]["accuracy"] == 1
    ehat_says("train --task text --resume --max_steps 2")
    assert stored("results.json")["last"]["accuracy"] == 1


def test_scoring_never_guesses_what_unnamed_outputs_mean(ehat_says, records):
    fine_tuned(["positive", "negative"])
    assert "--labels names the model's outputs" in ehat_says(f"eval model {ROWS}", 2)
    assert records(f"eval model {ROWS} --labels positive negative")[0]["accuracy"] == 1
    fine_tuned(["0", "1"], id2label={0: "good", 1: "bad"})
    assert records(f"eval model {ROWS}")[0]["accuracy"] == 1


@pytest.mark.parametrize("outputs", [["LABEL_0", "LABEL_1"], ["positive", "negative"]])
def test_a_teacher_speaks_in_the_students_order(outputs):
    model = fine_tuned(["positive", "negative"], id2label=dict(enumerate(outputs)))
    save_stock("student", "bert", None)
    task = load_task("text", DataOptions(train_file=["rows.csv"], text_columns=["text"]), 32)
    student, tokenizer, _ = task.load_start("student", True, None)
    assert student.config.id2label == {0: "negative", 1: "positive"}
    teacher = task.load_teacher("model", tokenizer)
    assert torch.equal(teacher.classifier.weight, model.classifier.weight.flip(0))


def test_listed_labels_order_an_unnamed_teacher():
    model = fine_tuned(["negative", "positive"])
    save_stock("student", "bert", "SequenceClassification", id2label={0: "positive", 1: "negative"})
    options = DataOptions(text_columns=["text"], labels=["negative", "positive"])
    task = load_task("text", options, 32)
    teacher = task.load_teacher("model", task.load_start("student", True, None).tokenizer)
    assert torch.equal(teacher.classifier.weight, model.classifier.weight.flip(0))


def test_a_teacher_with_another_vocabulary_is_refused(ehat_says):
    fine_tuned(["a", "b"])
    save_stock("teacher", "bert", "SequenceClassification")
    vocabulary = stock_tokenizer("bert").get_vocab()
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("teacher")
    said = ehat_says(f"{STILL} --model_name_or_path model --teacher teacher", 2)
    assert "another vocabulary" in said


def test_a_named_task_scores_its_own_positive_class(records):
    names = {0: "equivalent", 1: "not_equivalent"}
    model, _ = save_stock("model", "bert", "SequenceClassification", id2label=names)
    model.classifier.bias[0] = 50
    model.save_pretrained("model")
    Path("dev.tsv").write_text("label\tsentence1\tsentence2\n" + "1\ta\tb\n" * 3 + "0\ta\tc\n")
    (scores,) = records("eval model --task mrpc --validation_file dev.tsv")
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((0.75, 6 / 7))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"num_labels": 1}, "sigmoid"), ({"problem_type": "multi_label_classification"}, "multi-")],
)
def test_training_replaces_another_kind_of_head_only_when_told(ehat_says, changes, cause):
    fine_tuned(["0", "1"])
    save_stock("model", "bert", "SequenceClassification", **changes)
    assert cause in ehat_says(f"{STILL} --model_name_or_path model", 2)
    said = ehat_says(f"{STILL} --model_name_or_path model --problem_type classification")
    assert "becomes a single-label classifier" in said


def test_a_taggers_head_is_not_taken_for_a_classifiers(ehat_says):
    fine_tuned(["a", "b"])
    tagger, _ = save_stock("model", "bert", "TokenClassification")
    assert "classifier.weight" in ehat_says(f"{STILL} --model_name_or_path model")
    weights = load_file("checkpoints/text/best/model.safetensors")
    assert not torch.equal(weights["classifier.weight"], tagger.classifier.weight)


def test_a_gpts_trained_head_gets_no_end_token_and_a_new_one_does(ehat_says, records):
    fine_tuned(["a", "b"])
    for head, ends in ("SequenceClassification", False), ("CausalLM", True):
        save_stock("model", "gpt2", head, pad_token_id=0)
        ehat_says(f"{STILL} --model_name_or_path model --overwrite")
        ids = transformers.AutoTokenizer.from_pretrained("checkpoints/text/best")("a")["input_ids"]
        assert (ids[-1] == 0) == ends == stored("best/config.json")["ehat_reads_end_token"]
        by_default, named = (
            records(f"eval checkpoints/text {flag}") for flag in ("", "--tokenizer_name model")
        )
        assert by_default == named
    save_stock("teacher", "gpt2", "SequenceClassification")
    said = ehat_says(f"{STILL} --model_name_or_path model --overwrite --teacher teacher", 2)
    assert "ends each text with a token" in said
