import json

import numpy as np
import pytest

import ehat
from ehat.data.options import DataOptions
from ehat.data.readers import squad_files
from ehat.data.readers.squad_files import Question
from ehat.evaluation.squad_metrics import score_answers
from ehat.tasks import load_task

from ..support.models import tiny_tokenizer

CONTEXT = "a b c d e f g h i j k l m n o p q r s t u"


def entry(answer, question="x y"):
    answers = [{"answer_start": CONTEXT.find(answer), "text": answer}] if answer else []
    return {"id": answer or "none", "question": question, "answers": answers}


def dev_set(path, entries, name="squad_v2"):
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": entries}]}]}))
    task = load_task(name, DataOptions(validation_file=path), 14)
    return task.dev_sets(tiny_tokenizer())[""]


def oracle(data):
    logits = np.zeros((len(data), 2, 14), np.float32)
    for side, key in enumerate(["start_positions", "end_positions"]):
        logits[np.arange(len(data)), side, data.column(key)] = 5
    return logits


def test_windows_cover_the_context_and_point_at_the_answer(tmp_path):
    dev, tokenizer = dev_set(tmp_path / "dev.json", [entry("h i j")]), tiny_tokenizer()
    windows = [dev.data[i] for i in range(len(dev.data))]
    texts = [tokenizer.decode(list(w["input_ids"])) for w in windows]
    parts = "a b c d e f g h i", "f g h i j k l m n", "k l m n o p q r s", "p q r s t u"
    assert texts == [f"[CLS] x y [SEP] {part} [SEP]" for part in parts]
    positions = [(w["start_positions"], w["end_positions"]) for w in windows]
    assert positions == [(0, 0), (6, 8), (0, 0), (0, 0)]
    assert list(windows[-1]["token_type_ids"]) == [0] * 4 + [1] * 7


def test_perfect_logits_give_perfect_answers(tmp_path):
    dev = dev_set(tmp_path / "dev.json", [entry("b"), entry(""), entry("t u", question="x " * 99)])
    assert dev.metrics(oracle(dev.data), None) == {"f1": 100, "exact_match": 100}
    assert dev.constant["f1"] == pytest.approx(100 / 3)


def test_an_answer_lies_in_the_context_and_ends_after_it_starts(tmp_path):
    dev = dev_set(tmp_path / "dev.json", [entry("c d")], "squad")
    logits = oracle(dev.data)
    logits[:, :, :4] = 99  # the question, and the first token
    logits[0, 1, 4] = 9
    assert dev.metrics(logits, None)["exact_match"] == 100


def test_the_official_rules(official_squad):
    texts = ["The Cat's hat!", "cats  hat", "a hat, a HAT", "", "the", "Théâtre—an act", "act"]
    for answer in texts:
        for reference in texts:
            scores = score_answers([answer], [Question("", "", "", [(0, reference)])])
            assert scores == pytest.approx(official_squad([answer], [[reference]]))
    assert score_answers(["hat"], [Question("", "", "", [(0, "cat"), (0, "hat")])])["f1"] == 100


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([entry("")], "the question 'none' has no answer; use the task squad_v2"),
        ([{"id": "1"}], "article 1: SQuAD's format needs 'question'"),
        ([], "has 0 questions"),
    ],
)
def test_malformed_files(tmp_path, entries, message):
    with pytest.raises(ehat.InputError, match=f"dev.json.*{message}"):
        dev_set(tmp_path / "dev.json", entries, "squad")


def test_the_hub(local_hub, monkeypatch):
    row = {
        "id": "1",
        "question": "x",
        "context": "a b",
        "answers": {"text": ["b"], "answer_start": [2]},
    }
    monkeypatch.setitem(squad_files.HUB_PATHS, "squad", local_hub("default", train=[row]))
    (data,) = load_task("squad", DataOptions(), 14).train_data(tiny_tokenizer()).values()
    assert (data[0]["start_positions"], len(data)) == (4, 1)
