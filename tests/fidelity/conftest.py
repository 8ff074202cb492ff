import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = str(tmp_path / "modules")
    for name in ("transformers.dynamic_module_utils.HF_MODULES_CACHE",):
        monkeypatch.setattr(name, modules)
    monkeypatch.syspath_prepend(modules)


@pytest.fixture
def records(ehat_says):
    """Runs a command with `--output`, and returns what it wrote."""

    def run(words):
        ehat_says(f"{words} --output out.jsonl")
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    return run
