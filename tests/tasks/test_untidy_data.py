"""Ordinary files that are not quite what a format's authors had in mind."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import transformers

from ehat import InputError, TextBlocks
from ehat.data.options import DataOptions
from ehat.data.readers.binarised import read_sentences
from ehat.data.tokenising import bounded_for
from ehat.data.vocabulary import Dictionary
from ehat.evaluation.dev_set import DevSet, score_warnings
from ehat.models.hat.options import HatOptions
from ehat.tasks import load_task

from ..support.corpora import binarise, write_text
from ..support.models import tiny_tokenizer

SMALL = {"embed_dim": 8, "ffn_embed_dim": 8, "attention_heads": 2, "layers": 1}
SMALL = {f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in SMALL.items()}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(content, name="rows.csv", **options):
    Path(name).write_text(content, "utf-8")
    options = {"train_file": name, "validation_file": name, "text_columns": "text"} | options
    return load_task("text", DataOptions(**options), 16)


def column(*labels, **options):
    return table("text,label\n" + "".join(f"a,{label}\n" for label in labels), **options)


def labels_of(task):
    return [label for _, label in task.read_dev()[""]]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("title", ["Reviews", 'The "text" of 3" disks, by label\n\nExported: May'])
def test_a_title_above_the_header_makes_no_difference(separator, title):
    rows = "text,label\na b,yes\nc,no\nd\n".replace(",", separator)
    task = table(f"{title}\n{rows}", "rows.tsv" if separator == "\t" else "rows.csv")
    with pytest.raises(InputError, match=f"line {title.count(chr(10)) + 5}: the row has 1 fields"):
        labels_of(task)
    task = table(f"{title}\n{rows[:-2]}", "rows.tsv" if separator == "\t" else "rows.csv")
    assert list(task.read_dev()[""]) == [(["a b"], 1), (["c"], 0)]


@pytest.mark.parametrize("mark", ["-", "?", "\u2013"])
def test_rows_marked_as_unlabelled_are_left_out_and_counted(caplog, mark):
    assert labels_of(column("yes", mark, "no", mark)) == [1, 0]
    assert labels_of(column("0.5", mark, "2")) == [0.5, 2]
    assert f"left out 2 rows whose label is {mark!r}" in caplog.text


def test_a_mark_is_a_class_where_it_plainly_is_one(caplog):
    assert column("+", "-", "0").classes == ["+", "-", "0"]
    assert column("-1", "1").classes == ["-1", "1"]
    assert column("A+", "A", "A-", "C++", "C#").classes == ["A", "A+", "A-", "C#", "C++"]
    assert labels_of(column("a", "b", "-", labels=["a", "b", "-"])) == [0, 1, 2]
    assert "warning" not in caplog.text


@pytest.mark.parametrize(
    ("labels", "odd"),
    [
        (["0", "1", "-1"], "-1"),
        (["1", "2", "unknown"], "unknown"),
        (["positive"] * 30 + ["negative", "postive"], "postive"),
    ],
)
def test_an_odd_class_gets_a_warning_with_a_remedy(caplog, labels, odd):
    assert odd in column(*labels).classes
    said = caplog.text
    assert repr(odd) in said and "--skip_labels" in said
    task = column(*labels, skip_labels=[odd])
    assert len(task.classes) == 2 and len(labels_of(task)) == len(labels) - 1


def test_whole_amounts_get_a_warning(caplog):
    assert len(column(*range(100, 130)).classes) == 30
    assert "--problem_type regression" in caplog.text


@pytest.mark.parametrize(
    "spellings", [("not spam", "not_spam"), ("1", "01"), ("café", "cafe\u0301"), ("ok", "ok.")]
)
def test_one_class_spelt_two_ways(spellings):
    with pytest.raises(InputError, match=r"line 3: .* only in spelling.*--labels"):
        labels_of(column(*spellings, "7"))
    assert labels_of(column(*spellings, "7", labels=[spellings[0], "7"])) == [0, 0, 1]
    assert labels_of(column(*spellings, labels=spellings)) == [0, 1]


def test_a_text_column_that_is_empty_throughout(caplog):
    rows = "text,body,label\n,a,yes\n,b,no\n"
    with pytest.raises(InputError, match="the column 'text' is empty in every row"):
        labels_of(table(rows))
    assert labels_of(table(rows, text_columns=["text", "body"])) == [1, 0]
    assert "'text' is empty in every row" in caplog.text


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("filler", ["a b c ", " " * 9999 + "d"])
def test_only_a_long_texts_kept_end_is_tokenised(side, filler):
    tokenizer, text = tiny_tokenizer(), "x y " + filler * (3 * 10**6 // len(filler)) + " w"
    tokenizer.truncation_side = side
    part = bounded_for(tokenizer, text, 8)
    assert len(part) < 20_000 or " " * 9999 in filler
    near = text[:99_999] if side == "right" else text[-99_999:]
    got, expected = (tokenizer(x, truncation=True, max_length=8) for x in (part, near))
    assert got == expected


def squad(answers, tokenizer):
    qas = [{"id": str(n), "question": "a", "answers": listed} for n, listed in enumerate(answers)]
    context = "b c d e " + "f " * 50 + "g"
    Path("q.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": context, "qas": qas}]}]})
    )
    task = load_task("squad", DataOptions(train_file="q.json", validation_file="q.json"), 99)
    (data,) = task.train_data(tokenizer).values()
    spans = (
        data[i]["input_ids"][data[i]["start_positions"] : data[i]["end_positions"] + 1]
        for i in range(len(data))
    )
    return [tokenizer.decode(list(ids)) for ids in spans], task.dev_sets(tokenizer)[""]


def python_tokenizer():
    Path("vocab.txt").write_text("".join(f"{c} 1\n{c}@@ 1\n" for c in string.ascii_lowercase))
    Path("bpe.codes").write_text("a b 1\n")
    return transformers.PhobertTokenizer("vocab.txt", "bpe.codes")


@pytest.mark.parametrize("make", [tiny_tokenizer, python_tokenizer])
def test_a_wrong_answer_start_is_mended_or_counted(caplog, make):
    starts = [("c d", 2), ("c d", 5), ("e", "6"), ("g", 0), ("z", 1)]
    answers = [[{"text": text, "answer_start": start}] for text, start in starts]
    trained, dev = squad([*answers, [{"text": "z"}, {"text": "b", "answer_start": 0}]], make())
    assert trained == ["c d", "c d", "e", "b"] and dev.scored == 6
    said = caplog.text
    assert "1 answers are not at their answer_start, but nearby" in said and "2 answers" in said


def test_a_python_tokenizer_makes_blocks():
    Path("text.txt").write_text("c d e\n")
    tokenizer = python_tokenizer()
    assert TextBlocks("text.txt", tokenizer, 8)[0]["input_ids"] == tokenizer("c d e")["input_ids"]


def test_a_dictionary_as_fairseq_reads_it():
    Path("dict.txt").write_text("a -3\n 7\nb +2 \na 0 #fairseq:overwrite\n")
    vocab = Dictionary(Path("dict.txt"))
    assert vocab.symbols[4:] == ["a", "", "b", "a"]
    assert vocab.encode(["b a </s>"]) == [[6, 7, 3, 2]]


@pytest.mark.parametrize(("code", "dtype"), [(9, "<u4"), (10, "<u8")])
def test_ids_past_16_bits(code, dtype):
    np.array([70_000, 2], dtype).tofile("big.bin")
    numbers = np.array([1], "<u8").tobytes() + bytes([code]) + np.array([1], "<u8").tobytes()
    Path("big.idx").write_bytes(b"MMIDIDX\0\0" + numbers + np.array([2, 0, 0], "<i4").tobytes())
    assert list(read_sentences(Path("big.idx"), 70_001)[0]) == [70_000, 2]


@pytest.mark.parametrize("is_raw", [False, True])
def test_fairseqs_further_parts_and_its_raw_format(is_raw):
    counts = ("train", 5), ("train1", 3), ("valid", 2)
    folder = binarise(write_text(Path("data"), counts))
    if is_raw:
        [file.unlink() for end in ("idx", "bin") for file in folder.glob(f"*.{end}")]
        for file in write_text(Path("text"), counts).iterdir():
            file.rename(folder / f"{file.stem}.de-en{file.suffix}")
    task = load_task("translation", DataOptions(data_dir="data"), 64, SMALL)
    vocabs = task.load_start(None, False, None).tokenizer
    assert vocabs.source.symbols[4] == "eins"
    assert [len(data) for data in task.train_data(vocabs).values()] == [5, 3]


def test_hats_archs_have_its_defaults():
    french = HatOptions.from_hat({"arch": "transformersuper_wmt_en_fr", "encoder-embed-dim": 640})
    assert (french.decoder_embed_dim, french.decoder_ffn_embed_dim) == (640, 2048)
    big = HatOptions.from_hat({"arch": "transformersuper_wmt_en_de_big_t2t", "relu-dropout": 0.2})
    assert (big.dropout, big.activation_dropout, big.decoder_normalize_before) == (0.3, 0.2, True)


@pytest.mark.parametrize(
    ("targets", "tokenizer"),
    [
        (["今天天气很好。", "我们去公园散步。"], "zh"),
        (["今日はいい天気です。", "公園へ行きます。"], "char"),
        (["das Wetter ist gut.", "wir gehen nach 東京."], "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(targets, tokenizer):
    for split in "train", "valid":
        Path(f"{split}.src").write_text("a\nb\n")
        Path(f"{split}.tgt").write_text("\n".join(targets), "utf-8")
    options = DataOptions(data_dir=".", source_lang="src", target_lang="tgt")
    task = load_task("translation", options, 64, SMALL)
    vocabs = task.load_start(None, False, None).tokenizer
    scores = task.score_generated(vocabs, lambda _: targets)
    assert scores["bleu"] == pytest.approx(100) and f"tok:{tokenizer}|" in scores["bleu_signature"]


@pytest.mark.parametrize(
    ("metric", "score", "constant", "count", "warning"),
    [
        ("accuracy", 0.533, 0.527, 300, "within noise"),
        ("accuracy", 0.533, 0.527, 300_000, None),
        ("accuracy", 0.5, 0.527, 300, "no better"),
        ("pearson", 0.1, 0, 300, "within noise"),
        ("pearson", 0.2, 0, 300, None),
        ("f1", 52, 50, 300, "within noise"),
    ],
)
def test_a_score_near_a_constants_gets_a_warning(metric, score, constant, count, warning):
    warnings = score_warnings({metric: score}, DevSet(range(count), None, {metric: constant}))
    assert [warning in said for said in warnings] == ([True] if warning else [])
