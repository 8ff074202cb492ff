import re
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

import ehat

DOCS = Path(__file__).resolve().parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["kernels.md", "models.md", "training.md", "translation.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(blocks(page, "python"))
    assert program
    AcceleratorState._reset_state(True)
    exec(program, {})


def test_the_space_file_fits_bert_base(tmp_path):
    (tmp_path / "space.yaml").write_text(*blocks("models.md", "yaml"))
    base = ehat.SearchSpace.load("ehat").largest
    assert ehat.SearchSpace.load(tmp_path / "space.yaml", base).largest == base
