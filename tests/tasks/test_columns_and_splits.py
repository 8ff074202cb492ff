"""Columns that are inferred, and rows that are held out."""

import json
from pathlib import Path

import pyarrow.parquet
import pytest

import ehat
from ehat.data.columns import find_columns
from ehat.data.options import DataOptions
from ehat.data.readers.table import read_table
from ehat.data.splitting import RowLayout, split_file
from ehat.storage.files import write_records
from ehat.tasks import load_task

from ..support.stock import save_stock

CELLS = {
    "prose": lambda n: f'the film, part {n}, was "fine"\nand long',
    "chinese": lambda n: f"这部电影很好看{n}",
    "id": str,
    "date": lambda n: f"2024-01-01 10:{n:02}",
    "kind": lambda n: ["not spam", "spam"][n % 2],
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, **kinds):
    rows = [{key: CELLS[kind](n) for key, kind in kinds.items()} for n in range(40)]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        write_records(name, rows)
    return Path(name)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("kinds", "texts", "labels"),
    [
        ({"n": "id", "when": "date", "Body": "prose", "spam?": "kind"}, ["Body"], ["spam?"]),
        ({"a": "chinese", "b": "kind", "c": "kind"}, ["a"], ["b", "c"]),
        (
            {"title": "prose", "Review": "prose", "lang": "kind", "Class": "id"},
            ["Review"],
            ["Class"],
        ),
        ({"hypothesis": "prose", "premise": "prose"}, ["premise", "hypothesis"], []),
    ],
)
def test_columns_are_found_by_name_or_by_content(name, kinds, texts, labels):
    assert find_columns(write(name, **kinds))[:2] == (texts, labels)


@pytest.mark.parametrize("title", ["A report\n", "A report,\n# Exported today\n\n"])
def test_a_title_above_the_header_changes_nothing(title):
    path = write("a.csv", body="prose", kind="kind")
    path.write_text(title + path.read_text())
    assert find_columns(path)[:2] == (["body"], ["kind"])


def test_two_readings_are_refused():
    with pytest.raises(ehat.InputError, match=r"\['title', 'body'\] all hold texts"):
        find_columns(write("a.csv", title="prose", body="prose"))
    Path("b.csv").write_text("".join(f"the film number {n} was very fine,1\n" for n in range(9)))
    with pytest.raises(ehat.InputError, match="give it a header"):
        find_columns(Path("b.csv"))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_the_parts_have_each_row_once_and_at_its_place(name):
    def rows(path):
        return [(where.rpartition(", ")[2], *x) for where, x in read_table(path, [["a"], ["b"]])]

    path = write(name, a="prose", b="kind")
    split = split_file(path, RowLayout("a"), held_out=["one", "two"], seed=0, home=Path())
    assert [len(rows(file)) for file in split.files.values()] == [32, 4, 4]
    assert sorted(row for file in split.files.values() for row in rows(file)) == sorted(rows(path))
    assert (
        split_file(path, RowLayout("a"), held_out=["one", "two"], seed=1, home=Path()).files
        != split.files
    )


def test_equal_texts_stay_together():
    Path("a.txt").write_text("".join(f"text {n % 20}\n" for n in range(100)))
    split = split_file(Path("a.txt"), RowLayout(), held_out=["one"], seed=0, home=Path())
    first, second = ({*file.read_text().split("\n")} - {""} for file in split.files.values())
    assert (len(first), len(second)) == (18, 2)
    with pytest.raises(ehat.InputError, match="has 2 different rows, too few"):
        split_file(split.files["one"], RowLayout(), held_out=["one", "two"], seed=0, home=Path())


def test_train_needs_only_a_file_and_resumes_on_the_same_split(ehat_says):
    save_stock("model", "bert", "SequenceClassification")
    write("a.csv", n="id", body="prose", topic="kind")
    command = "train --model_name_or_path model --train_file a.csv --output_dir runs"
    said = ehat_says(f"{command} --max_steps 1")
    assert "('body',)" in said and "'topic'" in said and "36 for training, 4 for validation" in said
    ehat_says(f"{command} --max_steps 2 --resume")
    assert json.loads(Path("runs/text/results.json").read_text())["resumed_from_step"] == 1
    assert "accuracy" in ehat_says("eval runs/text")


def test_a_fault_in_a_part_is_named_in_the_users_file(ehat_says):
    save_stock("model", "bert", "SequenceClassification")
    Path("a.csv").write_text(
        "text,label\n" + "".join(f"a {n},{'' if n == 7 else n % 2}\n" for n in range(20))
    )
    assert "error: a.csv, line 9" in ehat_says(
        "train --model_name_or_path model --train_file a.csv", 2
    )


@pytest.mark.parametrize("seed", range(5))
def test_training_keeps_a_row_of_each_class(seed):
    write_records("a.csv", ({"text": n, "labels": f"a; b{min(n, 15)}"} for n in range(40)))
    split = split_file(
        Path("a.csv"),
        RowLayout("text", ["labels"]),
        held_out=["one", "two"],
        seed=seed,
        home=Path(),
    )
    assert len({cell for _, (cell,) in read_table(split.files["training"], [["labels"]])}) == 16


@pytest.mark.parametrize("seed", range(3))
def test_a_split_keeps_the_classes_of_the_column_that_the_tagger_reads(seed):
    rows = ({"tokens": [str(n)], "label": 0, "tags": [f"B-{min(n, 15)}"]} for n in range(40))
    write_records(path := Path("a.jsonl"), rows)
    layout = load_task("tag", DataOptions()).row_layout(path)
    split = split_file(path, layout, held_out=["one", "two"], seed=seed, home=Path())
    training = read_table(split.files["training"], [["tags"]], with_lists=True)
    assert len({cell for _, (cell,) in training}) == 16


def parts_of(lines, task="text", name="a.txt", **options):
    Path(name).write_text("\n".join(lines) + "\n")
    layout = load_task(task, DataOptions()).row_layout(Path(name))
    split = split_file(Path(name), layout, held_out=["one", "two"], seed=0, home=Path(), **options)
    return [[*filter(None, file.read_text().split("\n"))] for file in split.files.values()]


DIFFERENT = [f"the café's film number {number}" for number in range(200)]


def test_texts_that_a_tokenizer_might_not_tell_apart_stay_together():
    spellings = str, str.upper, lambda text: text.replace("é", "e").replace(" ", "  ") + "!"
    parts = parts_of([spelt(text) for spelt in spellings for text in DIFFERENT])
    numbers = [{line.split()[-1].strip("!") for line in part} for part in parts]
    assert [*map(len, numbers)] == [160, 20, 20]


def test_conversations_that_differ_only_in_an_id_stay_together():
    rows = (
        {"id": n, "messages": [{"role": "assistant", "content": DIFFERENT[n % 50]}]}
        for n in range(400)
    )
    parts = parts_of([*map(json.dumps, rows)], "clm", "a.jsonl")
    different = [{str(json.loads(line)["messages"]) for line in part} for part in parts]
    assert [*map(len, different)] == [40, 5, 5]


def test_no_held_out_line_of_running_text_is_in_another_part():
    training, valid, test = map(set, parts_of(DIFFERENT * 3, "clm"))
    assert valid and test
    assert len(training) + len(valid) + len(test) == len(training | valid | test) == 200


def test_a_text_that_would_swamp_a_part_goes_to_training():
    training, *held_out = parts_of(DIFFERENT + ["yes"] * 3000 + ["no"] * 3000)
    assert len({*training}) == 162 and [*map(len, held_out)] == [20, 20]


def test_the_parts_of_a_large_file_are_a_sample_from_all_of_it():
    lines = [f"text {number:04}" for number in range(4000)]
    training, *held_out = parts_of(lines, most_bytes=10_000)
    assert len(training) + sum(map(len, held_out)) == pytest.approx(1000, rel=0.1)
    assert training[0] < "text 0050" and training[-1] > "text 3950"
