"""The same rows give the same results, however they were saved."""

import json
from pathlib import Path

import openpyxl
import pandas
import pytest
import torch
import transformers
from seqeval.metrics import f1_score

import ehat
from ehat.data import tokenising
from ehat.data.data_file import data_file
from ehat.data.options import DataOptions
from ehat.data.readers.table import read_table
from ehat.data.readers.tag_files import is_conll
from ehat.data.splitting import RowLayout, split_file
from ehat.data.word_pieces import pieces_of
from ehat.tasks import load_task
from ehat.tasks.tagging import _as_seqeval_takes_them

from ..support.stock import TEXTS, save_stock, stock_tokenizer

ROWS = [('não é "bom", diz', "a"), ("ótima ação", "b"), ("café, 5 €", "a"), ("dull", "b")]
TRAIN = "train --max_steps 1 --space full --model_name_or_path model --output_dir ."
SAVERS = {
    "rows.xlsx": lambda frame, file: frame.to_excel(file, index=False, startrow=2),
    "tabs.txt": lambda frame, file: frame.to_csv(file, sep="\t", index=False, encoding="cp1252"),
    "unicode.txt": lambda frame, file: frame.to_csv(file, sep="\t", index=False, encoding="utf-16"),
    "windows.csv": lambda frame, file: frame.to_csv(file, sep=";", index=False, encoding="cp1252"),
    "commas.txt": lambda frame, file: frame.to_csv(file, index=False),
    "rows.tsv": lambda frame, file: frame.to_csv(file, sep="\t", index=False),
    "list.json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
}


def write_records(file, rows):
    Path(file).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_and_the_parts_of_its_split_have_its_rows(name):
    rows = ROWS + [(f"a, b {number}", "a") for number in range(30)]
    SAVERS[name](pandas.DataFrame(rows, columns=["text", "label"]), name)
    columns = [["text"], ["label"]]
    assert [tuple(row.values) for row in read_table(Path(name), columns)] == rows
    split = split_file(
        Path(name),
        RowLayout("text"),
        held_out=["validation", "testing"],
        seed=0,
        home=Path("parts"),
    )
    parts = [
        tuple(row.values) for file in split.files.values() for row in read_table(file, columns)
    ]
    assert sorted(parts) == sorted(rows)


@pytest.mark.parametrize(
    "content",
    ["очень хороший фильм".encode("cp1251"), "não é bom, ".encode() * 9 + b"\xff"],
    ids=["another code page", "damaged"],
)
def test_an_ambiguous_encoding_is_refused(content):
    Path("rows.csv").write_bytes(b"text\n" + content)
    with pytest.raises(ehat.InputError, match="save it as UTF-8"):
        next(read_table(Path("rows.csv"), [["text"]]))


@pytest.mark.parametrize("line", ["Well, well {}\n", "q{}\treset my password\n"])
def test_lines_without_a_header_are_no_table(line):
    Path("texts.txt").write_text("".join(map(line.format, range(5))))
    assert data_file(Path("texts.txt")).format == "lines"


def test_a_workbook_may_have_notes_but_no_second_table():
    book = openpyxl.Workbook()
    book.create_sheet("Notes", 0).append(["Read me first"])
    book["Sheet"].append(["text"]), book["Sheet"].append(["a"])
    book.save("rows.xlsx")
    assert [row.values for row in read_table(Path("rows.xlsx"), [["text"]])] == [["a"]]
    book.create_sheet("More").append(["text"])
    book.save("rows.xlsx")
    with pytest.raises(ehat.InputError, match="'Sheet', 'More'"):
        next(read_table(Path("rows.xlsx"), [["text"]]))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl", "rows.csv", "rows.xlsx"])
def test_an_empty_text_keeps_its_place_among_the_results(records, name):
    save_stock("model", "bert", "SequenceClassification")
    frame = pandas.DataFrame({"text": ["a", None, "b"]})
    frame.to_parquet("rows.parquet"), frame.to_csv("rows.csv", index=False)
    frame.to_excel("rows.xlsx", index=False)
    frame.to_json("rows.jsonl", orient="records", lines=True)
    assert [row["text"] for row in records(f"predict model --input {name}")] == ["a", "", "b"]


def test_every_command_reads_a_pairs_second_text(ehat_says, records):
    save_stock("model", "bert", "SequenceClassification")
    rows = [{"text": "a", "text_pair": text, "label": n % 2} for n, text in enumerate(TEXTS)]
    write_records("rows.jsonl", rows)
    theirs = transformers.pipeline("text-classification", "model")("a", text_pair=TEXTS[0])[0]
    ehat_says(f"{TRAIN} --train_file rows.jsonl --validation_file rows.jsonl --learning_rate 0")
    for name in "model", "text":
        ours = records(f"predict {name} --input rows.jsonl")[0]
        assert ours["probability"] == pytest.approx(theirs["score"], abs=1e-5)
    assert records("eval model --validation_file rows.jsonl") == records(
        "eval model --validation_file rows.jsonl --text_columns text text_pair"
    )


@pytest.mark.parametrize(
    ("labels", "status"), [("3 12 2,7 0 3,12 7 2", 2), ("3 2,7 4,4 7", 0), ("1 2,25 3,75", 0)]
)
def test_a_comma_in_a_label_is_a_decimal_only_where_it_is_no_list(ehat_says, labels, status):
    save_stock("model", "bert", None)
    Path("rows.tsv").write_text("text\tlabel\n" + "".join(f"a\t{x}\n" for x in labels.split()))
    said = ehat_says(
        f"{TRAIN} --task text --train_file rows.tsv --validation_file rows.tsv", status
    )
    assert ("--task multilabel" if status else "Predicting a value") in said


def test_a_language_model_learns_a_tables_texts_and_not_its_syntax():
    tokenizer = stock_tokenizer("gpt2")
    write_records("pages.jsonl", [{"url": "a b c", "text": text} for text in ("one\ntwo", "three")])
    ids = ehat.TextBlocks("pages.jsonl", tokenizer, 99)[0]["input_ids"]
    assert tokenizer.decode(ids) == "one\ntwo<|endoftext|>three<|endoftext|>"


def test_squad_as_datasets_writes_it_gives_the_same_scores(records):
    save_stock("model", "bert", "QuestionAnswering")
    asked = [{"id": str(n), "question": "what", "context": text} for n, text in enumerate(TEXTS)]
    rows = [x | {"answers": {"text": [x["context"][:4]], "answer_start": [0]}} for x in asked]
    write_records("rows.json", rows), pandas.DataFrame(rows).to_parquet("rows.parquet")
    paragraphs = [
        x | {"qas": [x | {"answers": [{"text": x["context"][:4], "answer_start": 0}]}]}
        for x in asked
    ]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    expected = records("eval model --validation_file squad.json")
    for name in "rows.json", "rows.parquet":
        assert records(f"eval model --validation_file {name}") == expected


@pytest.mark.parametrize(
    ("tags", "predicted", "f1"),
    [
        ("O B I I", "O B I O", 0),
        ("B-X M-X E-X S-X", "B-X M-X E-X O", 2 / 3),
        ("PER PER O LOC", "PER PER O O", 2 / 3),
        ("B_X I_X O B_X", "B_X I_X O O", 2 / 3),
    ],
)
def test_each_scheme_of_tags_gives_whole_entities(tags, predicted, f1):
    known = _as_seqeval_takes_them(("O", *tags.split()))
    truth, guess = ([*map(known.get, row.split())] for row in (tags, predicted))
    assert f1_score([truth], [guess]) == pytest.approx(f1)


@pytest.mark.parametrize(
    ("lines", "column"),
    [
        ("1 a O O|2 b B-ORG O|3 c I-ORG B-LOC||1 a B-ORG O|2 b B-LOC O", 3),
        ("a DT B-NP O|b NN I-NP B-ORG|c NN I-NP B-LOC", 4),
    ],
    ids=["GermEval", "CoNLL-2003"],
)
def test_the_column_of_outer_entities_is_scored(records, lines, column):
    names = dict(enumerate(["O", "B-ORG", "I-ORG", "B-LOC"]))
    save_stock("model", "bert", "TokenClassification", id2label=names)
    Path("dev.conll").write_text(lines.replace("|", "\n"))
    rows = (line.split() for line in lines.split("|"))
    Path("one.conll").write_text(
        "\n".join(f"{x[4 - column]} {x[column - 1]}" if x else "" for x in rows)
    )
    expected = records("eval model --validation_file one.conll")
    assert records("eval model --validation_file dev.conll") == expected
    assert records(f"eval model --validation_file dev.conll --label_column {column}") == expected


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_long_text_is_tokenised_in_parts_with_the_same_result(monkeypatch, family):
    tokenizer, text = stock_tokenizer(family), "  ".join(TEXTS * 3)
    write_records("rows.jsonl", [{"question": "what", "context": text}])
    reader = load_task("squad", DataOptions(), 40)

    def results():
        (pieces,) = pieces_of([(text, None)], tokenizer, 20, 4)
        windows = [*pieces.windows, *reader.inputs(Path("rows.jsonl"), tokenizer)]
        values = (x for window in windows for x in window.values())
        return [pieces.spans.tolist(), *(torch.tensor(x).tolist() for x in values)]

    whole = results()
    monkeypatch.setattr(tokenising, "_SHORT_TEXT", 25)
    assert results() == whole


def test_excel_quotes_the_cells_with_commas_between_tabs():
    Path("rows.txt").write_text('text\tlabel\n"fine, really"\tS\ndull\tM\nslow\tL\n')
    assert next(read_table(Path("rows.txt"), [["text"]])).values == ["fine, really"]
    assert not is_conll(Path("rows.txt"))


def test_a_null_text_does_not_shift_the_rows_of_a_split():
    texts = [None, *(f"text {number}" for number in range(1, 30))]
    pandas.DataFrame({"text": texts, "label": [*"a" * 29, "rare"]}).to_parquet("rows.parquet")
    split = split_file(
        Path("rows.parquet"),
        RowLayout("text", ["label"]),
        held_out=["validation"],
        seed=0,
        home=Path(),
    )
    assert "rare" in {row.values[0] for row in read_table(split.files["training"], [["label"]])}


def test_a_language_model_does_not_learn_prompts_without_their_answers():
    write_records(
        "rows.jsonl", [{"prompt": f"what is {n} and one", "completion": "4"} for n in "abc"]
    )
    with pytest.raises(ehat.InputError, match="'prompt', 'completion'"):
        ehat.TextBlocks("rows.jsonl", stock_tokenizer("gpt2"), 9)


def test_utf_8_is_known_by_a_late_and_only_character():
    Path("texts.txt").write_text(text := "a" * 199_999 + "é", encoding="utf-8")
    with data_file(Path("texts.txt")).open() as file:
        assert file.read() == text
