"""Taggers: their files, their windows, and transformers' answers."""

import json
from pathlib import Path

import pytest
import transformers
from seqeval.metrics import f1_score

import ehat
from ehat.data.readers.tag_files import read_sentences
from ehat.data.word_pieces import join_words, pieces_of
from ehat.models.families import WITH_TOKEN_TASKS

from ..support.stock import TEXTS, save_stock, stock_tokenizer

TAGS = {"id2label": dict(enumerate(["B-PER", "O", "I-PER", "B-LOC", "I-LOC"]))}
CLEAN = "ann\tB-PER\nlee\tI-PER\n#\tO\n\nto\tO\nrome\tB-LOC\n"
READ = [(["ann", "lee", "#"], ["B-PER", "I-PER", "O"]), (["to", "rome"], ["O", "B-LOC"])]
TRAIN = "train --model_name_or_path model --output_dir runs --cpu --warmup_steps 0"


def read(name, content):
    Path(name).write_bytes(content.encode())
    return [sentence[:2] for sentence in read_sentences(Path(name), ["tokens"], ["tags"])]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\t", "  ").replace("\n", " \n"),
        CLEAN.replace("\n\n", "\n\t\n\n\n"),
        "-DOCSTART- -X- O\n\n" + CLEAN.replace("\t", " NN "),
        "# id = 1\n1\tann\tB-PER\n2\tlee\tI-PER\n3\t#\tO\n\n# text = to\n1\tto\tO\n2\trome\tB-LOC",
    ],
)
def test_conll_as_people_save_it(content):
    assert read("a.conll", content) == READ


def test_tables_of_lists():
    lines = "\n".join(json.dumps({"Tokens": words, "tags": tags}) for words, tags in READ)
    assert read("a.jsonl", lines) == READ
    assert read("a.csv", "tokens,tags\n" + "\n".join(f'"{w}","{t}"' for w, t in READ)) == READ


def test_wnut_as_it_is(shared):
    counts = {
        "wnut17train.conll": 3394,
        "emerging.dev.conll": 1009,
        "emerging.test.annotated": 1287,
    }
    for name, count in counts.items():
        assert len(read_sentences(shared(f"data/wnut17/{name}"), ["tokens"], ["tags"])) == count


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.conll", "ann\tB-PER\nlee\tPER\n", "a.conll, line 2: the tag 'PER'"),
        ("a.conll", "ann\tB-PER\nlee\t0\n", "a.conll, line 2: the tag '0'"),
        ("a.conll", "ann\tB-PER\n\nlee\n", "a.conll, line 3"),
        ("a.conll", "ann B-PER\nnew york B-LOC\n", "a.conll, line 2"),
        ("a.conll", "\n\n", "0 sentences"),
        (
            "a.jsonl",
            '\n{"tokens": ["a"], "tags": ["O", "O"]}',
            "line 2: there are 1 tokens, but 2 tags",
        ),
        ("a.jsonl", '{"tokens": "a b", "tags": ["O", "O"]}', "line 1: tokens must be a list"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [7]}', "line 1: the tag '7'"),
        ("a.csv", "tokens,tags\n['a' 'b'],['O' 'O']", "line 2: ['a' 'b'] is not a list"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(ehat_says, name, content, cause):
    save_stock("model", "bert", "TokenClassification", **TAGS)
    Path(name).write_text(content)
    assert cause in ehat_says(f"{TRAIN} --train_file {name} --validation_file {name}", 2)


@pytest.mark.parametrize("name", ["bert", "roberta"])
@pytest.mark.parametrize(("length", "overlap"), [(99, 128), (9, 128), (8, 0), (4, 1)])
def test_each_word_is_labelled_once_at_its_first_piece(name, length, overlap):
    tokenizer, words = stock_tokenizer(name), ["abc", "d", "", "efghijklmn", "op", "q"]
    (pieces,) = pieces_of([join_words(words)], tokenizer, length, overlap)
    firsts = [
        tokenizer.decode([token]).strip()
        for window in pieces.windows
        for token, word in zip(window["input_ids"], window["labels"], strict=True)
        if word >= 0
    ]
    assert firsts == [word[0] for word in words if word] and pieces.seen.tolist() == [0, 1, 3, 4, 5]
    assert max(len(window["input_ids"]) for window in pieces.windows) <= length


def test_entities_are_the_pipelines_and_scores_are_seqevals(records, ehat_says):
    stock, tokenizer = save_stock("model", "bert", "TokenClassification", **TAGS)
    stock.classifier.bias -= stock(**tokenizer(TEXTS[2], return_tensors="pt")).logits[0].mean(0)
    stock.save_pretrained("model")  # so that the tags vary
    Path("in.txt").write_text("\n".join([*TEXTS, "", "  ann,  lee"]))
    ehat_says("export model --output_dir out")
    got = records("predict model --input in.txt")
    assert sum(len(row["entities"]) for row in got) > 4 and got[4]["entities"] == []
    for folder in "model", "out":
        find = transformers.pipeline("token-classification", folder, aggregation_strategy="first")
        for row in got:
            theirs = find(row["text"]) if row["text"] else []
            ours = [
                (x["type"], x["start"], x["end"], pytest.approx(x["probability"], abs=1e-5))
                for x in row["entities"]
            ]
            assert ours == [(x["entity_group"], x["start"], x["end"], x["score"]) for x in theirs]

    words = TEXTS[3].split()
    find = transformers.pipeline("token-classification", "model", ignore_labels=[])
    predicted = [
        token["entity"] for token in find(" ".join(words)) if not token["word"].startswith("##")
    ]
    truth = predicted[:8] + ["O"] * 7 + ["B-LOC"]
    Path("dev.conll").write_text("\n".join(map("\t".join, zip(words, truth, strict=True))))
    (scores,) = records("eval model --validation_file dev.conll")
    assert 0 < scores["f1"] == pytest.approx(f1_score([truth], [predicted]))


def test_a_long_text_is_tagged_to_its_end(records):
    save_stock("model", "bert", "TokenClassification", id2label={0: "NOUN", 1: "VERB"})
    Path("in.txt").write_text("some words " * 200)
    (got,) = records("predict model --input in.txt")
    assert " ".join(entity["text"] for entity in got["entities"]) == ("some words " * 200).strip()


@pytest.mark.parametrize("name", WITH_TOKEN_TASKS)
def test_a_tagger_learns_new_tags_and_exports(records, ehat_says, name):
    save_stock("model", name, "TokenClassification", **TAGS)
    Path("a.conll").write_text(CLEAN.replace("LOC", "city"))
    files = "--train_file a.conll --validation_file a.conll --space full"
    said = ehat_says(f"{TRAIN} {files} --max_steps 60 --eval_steps 60 --learning_rate 0.02")
    assert "no output for B-city" in said and "f1 1.0000" in said
    ehat_says("export runs/tag --output_dir out")
    predicted = [
        (x["type"], x["text"])
        for row in records("predict out --input a.conll")
        for x in row["entities"]
    ]
    assert predicted == [("PER", "ann lee"), ("city", "rome")]


def test_a_head_that_has_the_tags_stays_and_numbers_are_its_ids(ehat_says):
    stock, _ = save_stock("model", "bert", "TokenClassification", **TAGS)
    Path("a.jsonl").write_text('{"tokens": ["ann", "lee"], "ner_tags": [0, 2]}')
    Path("b.conll").write_text("ann B-PER\nlee I-PER")
    files = "--train_file a.jsonl --teacher model --validation_file"
    ehat_says(f"{TRAIN} {files} b.conll --max_steps 1 --learning_rate 0")
    trained = ehat.SupernetForTokenClassification.from_pretrained("runs/tag/best")
    assert trained.config.id2label == TAGS["id2label"]
    assert trained.classifier.weight.equal(stock.classifier.weight)
    by_name, by_number = (
        ehat.evaluate("model", ehat.RunOptions(validation_file=x)) for x in ("b.conll", "a.jsonl")
    )
    assert by_name[0].scores == by_number[0].scores


def test_every_kind_of_input_gives_the_same_entities(records):
    save_stock("model", "bert", "TokenClassification", id2label={0: "NOUN", 1: "VERB"})
    inputs = {"a.txt": "to rome", "a.conll": "to\nrome", "a.csv": "id,text\n1,to rome"}
    inputs |= {"a.tsv": "text\nto rome", "a.jsonl": '{"tokens": ["to", "rome"]}'}
    predicted = []
    for name, content in inputs.items():
        Path(name).write_text(content)
        predicted += records(f"predict model --input {name}")
    assert predicted == predicted[:1] * 5
    assert [x["start"] for x in predicted[0]["entities"]] == [0, 3]
