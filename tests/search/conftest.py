import pytest

import ehat
from ehat.cli import main

from ..support.models import tiny_model, tiny_tokenizer

SPACE = ehat.SearchSpace([12, 24], [1, 2, 4], [8, 20, 40], [1, 2, 3])


@pytest.fixture
def run(tmp_path):
    """A supernet whose folder and first class are named to do harm in HTML."""
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    tiny_model().save_pretrained(tmp_path / "model")
    SPACE.save(tmp_path / "space.json")
    rows = ["text,label", *["a b,<img src=x onerror=alert(1)>", "c d e,plain", "b,plain"] * 3]
    (table := tmp_path / "table.csv").write_text("\n".join(rows))
    flags = f"--task text --text_columns text --train_file {table} --validation_file {table} --cpu"
    flags += f" --model_name_or_path {tmp_path}/model --space {tmp_path}/space.json --max_steps 1"
    flags += " --sampling uniform --learning_rate 0"
    assert main(["train", *flags.split(), f"--output_dir={tmp_path}/<b>&amp;"]) == 0
    return f"'{tmp_path}/<b>&amp;/text' --cpu"
