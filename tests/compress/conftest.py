import random
from pathlib import Path

import pytest

from ehat.models.families import FAMILIES
from ehat.storage.files import write_records

from ..support.stock import save_stock

WORDS = ["fine", "dull", "ship", "good", "bad", "film", "on", "the"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    """With 120 texts, as lines and in a table. Those with `good` have the label 1."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    texts = [*dict.fromkeys(" ".join(rng.choices(WORDS, k=4)) for _ in range(200))][:120]
    Path("texts.txt").write_text("\n".join(texts))
    write_records("rows.csv", ({"review": text, "label": int("good" in text)} for text in texts))
    return texts


def save_source(family="bert", head="SequenceClassification", **changes):
    sizes = {"num_hidden_layers": 4} if family != "gpt_neo" else {}
    sizes |= {} if family in ("gpt2", "bloom") else {FAMILIES[family].ffn_size: 64}
    return save_stock("model", family, head, **sizes | changes)
