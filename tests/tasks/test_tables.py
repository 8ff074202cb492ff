"""The user's own table, as people really save it."""

import json

import pytest

import ehat
from ehat.cli import main
from ehat.data.options import DataOptions
from ehat.tasks import load_task

from ..support.models import tiny_model, tiny_tokenizer
from ..support.runs import assert_identical, weights_in

CLEAN = 'text,label\n"a, b",None\n"c ""d""",NA\ne,None\n'
ROWS = [
    {"text": "a, b", "label": "None"},
    {"text": 'c "d"', "label": "NA"},
    {"text": "e", "label": "None"},
]
SAVED_AS = {
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\ntext;label\na, b;None\n"c ""d""";NA\ne;None',
    "header.csv": CLEAN.replace("text,label", ' Text , "LABEL"'),
    "blank.csv": "\n,\n" + CLEAN.replace("NA\n", "NA\n \n,\n") + "\n",
    "spare.csv": CLEAN.replace("\n", ",,\n"),
    "plain.tsv": 'label\ttext\nNone\ta, b\nNA\tc "d"\n None \te\n',
    "quoted.tsv": 'text\tlabel\na, b\tNone\n"c ""d"""\tNA\ne\tNone\n',
    "two-lines.tsv": 'text\tlabel\n"a,\nb"\tNone\n"c ""d"""\tNA\ne\tNone\n',
    "rows.jsonl": "\ufeff" + "\r\n\n".join(map(json.dumps, ROWS)),
}


def task_for(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    options = {"train_file": path, "validation_file": path, "text_columns": "text"} | options
    return load_task("text", DataOptions(**options), 16)


def labels_of(task):
    return [label for _, label in task.read_dev()[""]]


@pytest.mark.parametrize("name", [*SAVED_AS, "rows.parquet"])
def test_it_trains_to_the_clean_file_s_weights(tmp_path, name):
    tiny_tokenizer().save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "clean.csv").write_text(CLEAN)
    if name in SAVED_AS:
        (tmp_path / name).write_bytes(SAVED_AS[name].encode())
    else:
        pytest.importorskip("pandas").DataFrame(ROWS).to_parquet(tmp_path / name)
    for file in tmp_path / "clean.csv", tmp_path / name:
        flags = f"--train_file {file} --validation_file {file} --output_dir {file}.run --cpu"
        flags += f" --model_name_or_path {tmp_path} --max_seq_length 16 --warmup_steps 0"
        assert main(f"train --task text --text_columns text --max_steps 2 {flags}".split()) == 0
    assert_identical(
        weights_in(f"{file}.run/text"), weights_in(tmp_path / "clean.csv.run" / "text")
    )
    config = json.loads((tmp_path / f"{name}.run" / "text" / "best" / "config.json").read_text())
    assert config["label2id"] == {"NA": 0, "None": 1}


@pytest.mark.parametrize(
    ("labels", "options", "classes", "expected"),
    [
        ("10 2 1.0 -1", {}, ["-1", "1", "2", "10"], [3, 2, 1, 0]),
        ("TRUE false True", {}, ["false", "true"], [1, 0, 1]),
        ("1 2.5 1e-1", {}, [], [1, 2.5, 0.1]),
        ("1 2,5 0,125", {}, [], [1, 2.5, 0.125]),
        ("1 2", {"problem_type": "regression"}, [], [1, 2]),
        ("1.5 2", {"problem_type": "classification"}, ["1.5", "2"], [0, 1]),
        ("no Yes yes", {"labels": ["yes", "no", "maybe"]}, ["yes", "no", "maybe"], [1, 0, 0]),
    ],
)
def test_labels(tmp_path, labels, options, classes, expected):
    content = "text;label\n" + "".join(f"a;{label}\n" for label in labels.split())
    task = task_for(tmp_path / "rows.csv", content, **options)
    assert (task.classes, labels_of(task)) == (classes, expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", ", line 1: there must be one column 'label', but there are 0"),
        (
            "a.csv",
            "\nwords,label\n",
            r", line 2: .* 'text', but .* columns are \['words', 'label'\]",
        ),
        (
            "a.csv",
            "text,text,label\n",
            ", line 1: there must be one column 'text', but there are 2",
        ),
        ("a.csv", "text,label\n", " has 0 rows"),
        ("a.csv", CLEAN + "f,g,NA\n", ", line 5: the row has 3 fields, the header 2"),
        ("a.csv", CLEAN + '"f\ng",NA\nh\n', ", line 7: the row has 1 fields"),
        ("a.csv", CLEAN + '"f,NA\ng,NA\n', ", line 5: the row is broken"),
        ("a.csv", CLEAN + "f,\n", ", line 5: the label is empty"),
        (
            "a.csv",
            CLEAN + "f,none\n",
            ", line 5: the label 'none' differs from 'None' only in case",
        ),
        ("a.csv", "text,label\na,0.5\nb,inf\n", ", line 3: the label 'inf' is not a number"),
        ("a.csv", "text,label\na,0.5\nb,1e99\n", ", line 3: the label 1e99 is outside"),
        ("a.csv", 'text,label\na,0.5\nb,"1,250"\n', ", line 3: the comma .* is ambiguous"),
        ("a.csv", (CLEAN + "очень хороший фильм,NA").encode("cp1251"), " is not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"', ", line 2 is not one JSON object"),
        ("a.jsonl", '{"text": "a", "label": null}', ", line 1: the label is empty"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', ", line 1: text is a list"),
        ("a.parquet", CLEAN, " as Parquet"),
    ],
)
def test_faults_are_named_with_file_and_line(tmp_path, name, content, message):
    with pytest.raises(ehat.InputError, match=name + message):
        labels_of(task_for(tmp_path / name, content))


def test_a_dev_label_that_training_lacks(tmp_path):
    (tmp_path / "dev.csv").write_text(CLEAN + "f,other\n")
    task = task_for(tmp_path / "train.csv", CLEAN, validation_file=tmp_path / "dev.csv")
    with pytest.raises(
        ehat.InputError, match=r"dev.csv, line 5: .*'other' is not one of \['NA', 'None'\]"
    ):
        labels_of(task)
