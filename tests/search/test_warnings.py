"""A figure that says little is not shown as a good one."""

import json
import random

from ehat.latency.terms import HAT_COLUMNS
from ehat.latency.timing import Timing, rounded


def test_a_noisy_machine_is_reported_everywhere(ehat_says, run, clock, tmp_path, monkeypatch):
    profile = f"profile {run} --samples 40 --overwrite --output {tmp_path}/p.csv"
    assert "warning" not in ehat_says(profile)
    rng = random.Random(0)
    clock.groups = lambda subnets: [{s: Timing(rng.uniform(1, 30), 130) for s in subnets}]
    said = ehat_says(profile)
    assert "predictor is poor" in said and "a typical subnet's latency varied" in said
    flags = f"--profile {tmp_path}/p.csv --latency_ms 500 --evo_iter 1 --output_dir {tmp_path}/s"
    said = ehat_says(f"search {run} {flags}")
    stored = json.loads((tmp_path / "s/results.json").read_text())["warnings"]
    for warning in "a constant answer", "predictor is poor", "latency varied by":
        assert warning in said and warning in " ".join(stored)
        assert warning in (tmp_path / "s/report.html").read_text()
    assert "a constant answer" in ehat_says(f"eval {run}")


def test_hats_file_for_its_predictor_fits_the_csv_that_it_names(ehat_says, tmp_path):
    rng, names = random.Random(0), [*HAT_COLUMNS, "latency_mean_encoder", "latency_mean_decoder"]
    rows = [names, *([rng.randint(1, 6) for _ in names] for _ in range(40))]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    (table := tmp_path / "all.csv").write_text(text)
    (file := tmp_path / "predictor.yml").write_text(
        f"lat-dataset-path: {table}\nfeature-norm: [640, 6]\nlat-norm: 200\nlr: 1e-5\n"
    )
    assert "Predictor from 40 rows" in ehat_says(f"profile --configs {file}")
    assert table.read_text() == text


def test_a_latency_of_seconds_has_no_exponent():
    assert [*map(rounded, (1734.2, 999.7, 92.64, 0.01234))] == ["1730", "1000", "92.6", "0.0123"]
