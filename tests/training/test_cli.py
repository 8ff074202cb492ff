import json
import subprocess
import sys

import numpy as np
import pytest
import transformers

import ehat
from ehat.cli import main

from ..support.models import tiny_model

datasets = pytest.importorskip("datasets")

from ehat.tasks import glue  # noqa: E402

HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"
ROWS = '1\t1\t2\t" a b\tb a\n0\t3\t4\tc\ta " c\n'
EXPECTED = [
    {"sentence1": '" a b', "sentence2": "b a", "label": 1},
    {"sentence1": "c", "sentence2": 'a " c', "label": 0},
]


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "glue" / "MRPC"
    folder.mkdir(parents=True)
    (folder / "train.tsv").write_text(HEADER + ROWS * 3)
    (folder / "dev.tsv").write_text(HEADER + ROWS)
    return folder


@pytest.fixture
def command(tmp_path, data):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model(num_labels=3).save_pretrained(tmp_path / "model")
    flags = {"data_dir": data, "model_name_or_path": tmp_path / "model", "output_dir": tmp_path}
    return ["train", "--cpu", "--max-seq-length=16", *(f"--{k}={v}" for k, v in flags.items())]


def test_train_with_flags_from_a_file(command, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(
        "num-epochs: 9\nlearning_rate: 1e-3\nmixed_precision: no\n"
    )
    assert main([*command, "--config", str(tmp_path / "recipe.yaml"), "--num_epochs", "2"]) == 0
    assert "new weights: classifier.bias, classifier.weight" in capsys.readouterr().out
    run = tmp_path / "mrpc"
    settings, results = (json.loads((run / f).read_text()) for f in ("run.json", "results.json"))
    assert (settings["task"], settings["learning_rate"], results["steps"]) == ("mrpc", 1e-3, 2)
    assert {"accuracy", "f1"} <= results["best"].keys()
    model = ehat.SupernetForSequenceClassification.from_pretrained(run / "best")
    assert model.config.id2label == {0: "not_equivalent", 1: "equivalent"}
    assert transformers.AutoTokenizer.from_pretrained(run / "best")("b")["input_ids"] == [2, 6, 3]


def test_the_defaults_are_the_original_recipe():
    config = ehat.TrainingConfig()
    assert (config.learning_rate, config.warmup_steps, config.num_epochs) == (2e-5, 100, 5)
    assert (config.adam_epsilon, config.weight_decay, config.max_grad_norm) == (1e-6, 0, 0)
    assert (config.per_gpu_train_batch_size, config.max_seq_length) == (32, 128)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_dir nowhere", "cannot read nowhere/train.tsv"),
        ("--space ehat", "the hidden size is 768, but the supernet's is only 24"),
        ("--max_seq_length 17", "max_seq_length is 17, but the model takes 16"),
        ("--learning_rate -1", "learning_rate must be finite and at least 0, not -1"),
        ("--backend cpu:mmx", "the cpu:mmx back end cannot run here"),
        ("--model_name_or_path /no/such/model", "cannot load the model /no/such/model"),
        ("--mixed_precision fp16", "fp16 needs a GPU"),
    ],
)
def test_user_errors_print_one_message(command, tmp_path, capsys, flags, message):
    assert main(command + flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "mrpc").exists()


def test_a_model_without_its_tokenizer(command, tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path / "bare")
    assert main([*command, "--model_name_or_path", str(tmp_path / "bare")]) == 2
    assert "tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + ROWS,
        HEADER + '1\t1\t2\t""" a b"\tb a\n0\t3\t4\tc\t"a "" c"\n',  # from a spreadsheet
        (HEADER + ROWS).replace("\n", "\r\n"),
        "\n" + HEADER.upper().replace("\t", " \t") + "\t\t\t\t\n" + ROWS.rstrip(),
    ],
)
def test_files_as_people_save_them(data, text):
    (data / "dev.tsv").write_bytes(text.encode())
    assert glue.MRPC.read(data.parent)["validation"].to_list() == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: the header must have one tab-separated column 'Quality'"),
        (HEADER.encode(), "has 0 rows"),
        ((HEADER + ROWS).replace("\t", ",").encode(), "tab-separated column 'Quality', but has 0"),
        ((HEADER + ROWS + "1\t2\n").encode(), "line 4: the row has 2 fields, the header 5"),
        (
            (HEADER + "yes" + ROWS[1:]).encode(),
            r"line 2: the label 'yes' is not one of \['0', '1'\]",
        ),
        ((HEADER + ROWS).encode("utf-16"), "not UTF-8"),
    ],
)
def test_malformed_files(data, content, message):
    (data / "dev.tsv").write_bytes(content)
    with pytest.raises(ehat.InputError, match=f"dev.tsv.*{message}"):
        glue.MRPC.read(data)


def test_the_hub_path_on_a_local_copy_of_its_layout(tmp_path, monkeypatch):
    for split in "train", "validation":
        datasets.Dataset.from_list(EXPECTED).to_parquet(tmp_path / "hub" / f"{split}.parquet")
    files = "".join(f"  - {{split: {s}, path: {s}.parquet}}\n" for s in ("train", "validation"))
    card = f"---\nconfigs:\n- config_name: mrpc\n  data_files:\n{files}---\n"
    (tmp_path / "hub" / "README.md").write_text(card)
    monkeypatch.setattr(glue, "HUB_PATH", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert glue.MRPC.read(None)["validation"].to_list() == EXPECTED
    monkeypatch.setattr(glue, "HUB_PATH", str(tmp_path / "absent"))
    with pytest.raises(ehat.InputError, match="--data_dir"):
        glue.MRPC.read(None)


def test_real_mrpc_has_all_its_rows(shared):
    data = glue.MRPC.read(shared("data/glue/MRPC"))
    assert data.num_rows == {"train": 3668, "validation": 408}
    assert sum(data["validation"]["label"]) == 279


def test_f1_is_binary():
    scores = glue.MRPC.metrics(np.array([[0, 1]] * 4), np.array([1, 1, 1, 0]))
    assert scores == pytest.approx({"accuracy": 3 / 4, "f1": 6 / 7})


def test_help_imports_no_heavy_library():
    program = "import sys, ehat.cli; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
