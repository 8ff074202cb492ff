import json
import subprocess
import sys

from tools import speed_chart

from .support.runs import ENVIRONMENT, ROOT


def test_the_headline_benchmarks_rehearse_and_are_drawn(tmp_path):
    """On a tiny model, for their code's sake. No time is judged."""
    rows = tmp_path / "rows.json"
    rows.write_text("an earlier run's")
    command = [sys.executable, "-m", "pytest", "--benchmark", "--rehearse", f"--rows_json={rows}"]
    command += ["-k", "fp32 and not test_ops and not host", "-p", "no:cacheprovider"]
    # pytest-benchmark would take itself for one of several workers, and time nothing.
    variables = {k: v for k, v in ENVIRONMENT.items() if not k.startswith("PYTEST_XDIST")}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "step fp32" in [row["case"] for row in json.loads(rows.read_text())]
    speed_chart.draw(rows, "a rehearsal", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
