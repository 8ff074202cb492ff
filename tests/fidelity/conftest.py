import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)


@pytest.fixture
def records(ehat_says):
    """Runs a command with `--output`, and returns what it wrote."""

    def run(command):
        ehat_says(f"{command} --output out.jsonl")
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    return run
