import pytest

import ehat
from ehat.cli import main
from ehat.search.stopwatch import Stopwatch
from ehat.search.timing import Timing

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
    assert main(["train", *flags.split(), f"--output_dir={tmp_path}/<b>&amp;"]) == 0
    return f"'{tmp_path}/<b>&amp;/text' --cpu"


class Clock:
    """Stands in for timing, so that no test depends on the machine's speed."""

    def __init__(self):
        self.timed, self.slowdown = [], 1.0

    def latency(self, subnet):
        return self.slowdown * (1 + subnet.bulk / 1000)

    def groups(self, subnets):
        for start in range(0, len(subnets), 16):
            self.timed += (group := subnets[start : start + 16])
            yield {
                subnet: Timing(self.latency(subnet), 0.01, yardstick_ms=self.slowdown)
                for subnet in group
            }


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(Stopwatch, "groups", lambda _, subnets: clock.groups(subnets))
    return clock
