"""Several labels for each text."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import f1_score

from ..support.stock import TEXTS, save_stock

NAMES = ["sea", "art, old", "law"]
MULTI = {"problem_type": "multi_label_classification", "id2label": dict(enumerate(NAMES))}
TRUTH = [[1, 1, 0], [0, 0, 0], [0, 1, 1]]
LISTS = [[name for name, x in zip(NAMES, row, strict=True) if x] for row in TRUTH]
FILES = {
    "wide.csv": 'Text,law,"art, old",sea\nab,0,1.0,TRUE\ncd,,no,0\nef,x,1,0',
    "cells.csv": 'text,labels\nab,"sea; art, old"\ncd,\nef,"art, old;LAW"',
    "python.tsv": "text\ttags\n"
    + "\n".join(f"{t}\t{x}" for t, x in zip(("ab", "cd", "ef"), LISTS, strict=True)),
    "lists.jsonl": "\n".join(
        json.dumps({"text": t, "label": x}) for t, x in zip(("ab", "cd", "ef"), LISTS, strict=True)
    ),
}


@pytest.mark.parametrize("file", FILES)
def test_each_layout_gives_the_scores_of_transformers(records, file):
    stock, tokenizer = save_stock("model", "bert", "SequenceClassification", **MULTI)
    out = stock(
        **tokenizer(["ab", "cd", "ef"], return_tensors="pt"), labels=torch.tensor(TRUTH).float()
    )
    Path(file).write_text(FILES[file])
    (scores,) = records(f"eval model --validation_file {file}")
    assert scores["loss"] == pytest.approx(out.loss.item(), abs=1e-6)
    for average in "micro", "macro":
        expected = f1_score(TRUTH, out.logits > 0, average=average, zero_division=0)
        assert scores[f"{average}_f1"] == pytest.approx(expected)


def test_predictions_and_the_export_are_the_pipelines(records, ehat_says):
    save_stock("model", "roberta", "SequenceClassification", **MULTI)
    Path("in.txt").write_text("\n".join(TEXTS[:3]))
    ehat_says("export model --output_dir out")
    for folder in "model", "out":
        expected = transformers.pipeline("text-classification", folder, top_k=None)(TEXTS[:3])
        for ours, theirs in zip(records("predict model --input in.txt"), expected, strict=True):
            assert ours["probabilities"] == pytest.approx(
                {x["label"]: x["score"] for x in theirs}, abs=1e-5
            )
            assert {*ours["labels"]} == {x["label"] for x in theirs if x["score"] > 0.5}


@pytest.mark.parametrize(
    ("file", "flags"), [("lists.jsonl", ""), ("wide.csv", "--label_columns law sea 'art, old'")]
)
def test_an_encoder_learns_them(records, ehat_says, file, flags):
    save_stock("model", "bert", "")
    Path(file).write_text(FILES[file])
    command = (
        f"train --task multilabel --model_name_or_path model --train_file {file} {flags} --cpu"
    )
    command += f" --validation_file {file} --output_dir runs --space full --warmup_steps 0"
    assert "macro_f1 1.0000" in ehat_says(
        f"{command} --max_steps 200 --eval_steps 200 --learning_rate 0.005"
    )
    predicted = [
        sorted(row["labels"]) for row in records(f"predict runs/multilabel --input {file}")
    ]
    assert predicted == list(map(sorted, LISTS))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('text,law,"art, old",sea\nab,0,2,1', "line 2: art, old is '2', but must be 1 or 0"),
        ("text,labels\nab,sea\ncd,see", "line 3: the label 'see' is not one of"),
        ('text,labels\nab,"[1, 0, 1]"', "line 2: the cell must list the labels that apply"),
        ("text,labels\n,sea", "no text in any row"),
        ("text,topic\nab,sea", "there must be one column 'label'"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(ehat_says, content, cause):
    save_stock("model", "bert", "SequenceClassification", **MULTI)
    Path("a.csv").write_text(content)
    assert cause in ehat_says("eval model --validation_file a.csv", 2)


def test_a_new_head_starts_at_each_labels_share(ehat_says):
    save_stock("model", "bert", "")
    Path("a.jsonl").write_text(FILES["lists.jsonl"])
    command = "train --task multilabel --model_name_or_path model --output_dir runs --max_steps 1"
    ehat_says(f"{command} --train_file a.jsonl --validation_file a.jsonl --learning_rate 0")
    bias = load_file("runs/multilabel/best/model.safetensors")["classifier.bias"]
    assert bias.sigmoid().tolist() == pytest.approx([3 / 5, 2 / 5, 2 / 5])
