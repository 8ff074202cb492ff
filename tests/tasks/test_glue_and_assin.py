import numpy as np
import pytest

import ehat
from ehat.data.options import DataOptions
from ehat.evaluation import metrics
from ehat.tasks import assin, glue, load_task

from ..support.models import tiny_tokenizer

HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"
ROWS = '1\t1\t2\t" a b\tb a\n0\t3\t4\tc\ta " c\n'
EXPECTED = [(['" a b', "b a"], 1), (["c", 'a " c'], 0)]
PAIR = '<pair entailment="{}" id="7" similarity="{}"><t>é</t>\n<h> b &amp; c</h></pair>'


def dev_rows(name, **options):
    sets = load_task(name, DataOptions(**options), 16).read_dev()
    return {key: list(rows) for key, rows in sets.items()}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + ROWS,
        HEADER + '1\t1\t2\t""" a b"\tb a\n0\t3\t4\tc\t"a "" c"\n',  # from a spreadsheet
        (HEADER + ROWS).replace("\n", "\r\n"),
        "\n" + HEADER.upper().replace("\t", " \t") + "\t\t\t\t\n" + ROWS.rstrip(),
        'sentence1,sentence2,label\n""" a b",b a,Equivalent\nc,a " c,0.0\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "MRPC").mkdir()
    (tmp_path / "MRPC" / "dev.tsv").write_bytes(text.encode())
    assert dev_rows("mrpc", data_dir=tmp_path) == {"": EXPECTED}


@pytest.mark.parametrize("text", ['x\t1\t\t"a, b\nx\t0\t*\tc', 'sentence\tlabel\n"a, b\t1\nc\t0'])
def test_cola_with_and_without_a_header(tmp_path, text):
    (tmp_path / "dev.tsv").write_text(text)
    assert dev_rows("cola", data_dir=tmp_path) == {"": [(['"a, b'], 1), (["c"], 0)]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mrpc", HEADER + ROWS + "1\t2\n", "line 4: the row has 2 fields, the header 5"),
        ("mrpc", HEADER + "yes" + ROWS[1:], r"line 2: the label 'yes' is not one of \['0', '1', "),
        ("stsb", "sentence1\tsentence2\tscore\na\tb\t50", "line 2: the label 50 is outside 0 to 5"),
        ("assin2", PAIR.format("Paraphrase", 2), "pair 7: the label 'Paraphrase' is not one of"),
        ("assin", PAIR.format("None", ""), "pair 7: the label '' is not a number"),
        ("assin", "<pair><t>a</t></pair>", "pair 1 has no <h>"),
        ("assin", "<corpus>\n<pair>", "is not valid XML.*line 2"),
    ],
)
def test_malformed_files(tmp_path, name, content, message):
    (tmp_path / "dev").write_text(content)
    with pytest.raises(ehat.InputError, match=f"dev.*{message}"):
        dev_rows(name, validation_file=tmp_path / "dev")


@pytest.mark.parametrize(
    ("target", "label"), [("both", (0, 4.5)), ("entailment", 0), ("similarity", 4.5)]
)
def test_assin_from_files_and_from_the_hub(tmp_path, local_hub, monkeypatch, target, label):
    (tmp_path / "assin-ptbr-dev.xml").write_text(f"<c>{PAIR.format('None', 4.5)}</c>", "utf-8")
    row = {
        "premise": "é",
        "hypothesis": "b & c",
        "relatedness_score": 4.5,
        "entailment_judgment": 0,
    }
    monkeypatch.setitem(assin.HUB_PATHS, "assin", (local_hub("full", validation=[row]), "full"))
    for folder in tmp_path, None:
        assert dev_rows("assin", data_dir=folder, assin_target=target) == {
            "": [(["é", "b & c"], label)]
        }


def test_both_mnli_sets_from_the_hub(tmp_path, local_hub, monkeypatch):
    first, second = ([{"premise": "a", "hypothesis": "b", "label": n}] for n in (1, 2))
    path = local_hub("mnli", validation_matched=first, validation_mismatched=second)
    monkeypatch.setattr(glue, "HUB_PATH", path)
    assert dev_rows("mnli") == {"matched": [(["a", "b"], 1)], "mismatched": [(["a", "b"], 2)]}
    monkeypatch.setattr(glue, "HUB_PATH", str(tmp_path / "absent"))
    with pytest.raises(ehat.InputError, match="--data_dir"):
        dev_rows("mnli")


def test_the_score_of_a_constant_answer(tmp_path):
    (tmp_path / "dev.tsv").write_text(HEADER + ROWS + "0\t\t\ta\tb\n" * 2)
    (dev,) = (
        load_task("mrpc", DataOptions(data_dir=tmp_path), 16).dev_sets(tiny_tokenizer()).values()
    )
    assert dev.constant == {"accuracy": 3 / 4, "f1": 2 / 5}
    assert metrics.correlations(np.ones((2, 1)), np.array([1, 2]))["pearson"] == 0
