"""Do winners meet their limits when they are timed again, and does evolution beat random search?

Usage: python tools/search_study.py RUN FOLDER
"""

import csv
import json
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np

from ehat.cli import main

BUDGET = "--population_size 40 --parent_size 10 --mutation_size 15 --crossover_size 15 --evo_iter 7"


def ehat(command):
    with redirect_stdout(StringIO()):
        if status := main(command.split()):
            raise SystemExit(status)


def rows_of(profile):
    with profile.open(newline="") as file:
        return list(csv.DictReader(file))


def winner_in(folder):
    return json.loads((folder / "results.json").read_text())["winner"]


def compare_strategies(run, folder, limit):
    print(f"The best loss among subnets predicted within {limit:.3g} ms")
    for seed in range(3):
        for strategy in "evolution", "random":
            out = folder / f"{strategy}-{seed}"
            flags = f"--strategy {strategy} --seed {seed} --latency_ms {limit} --output_dir {out}"
            ehat(f"search {run} --profile {folder}/profile.csv {BUDGET} {flags} --overwrite")
            front = json.loads((out / "results.json").read_text())["front"]
            loss = min(row["scores"]["loss"] for row in front if row["predicted_ms"] <= limit)
            print(f"  seed {seed}, {strategy}: {loss:.4f}", flush=True)


def time_winners_again(run, folder, limits):
    """Each in a new process."""
    out, again = folder / "evolution-0", folder / "again.csv"
    print("limit, the winner's median and noise, its median when timed again, and the verdict")
    for limit in limits:
        ehat(f"search {run} --output_dir {out} --resume --latency_ms {limit}")
        flags = f"--subnet_files {out}/best.json --output {again} --overwrite"
        command = [sys.executable, "-m", "ehat", "profile", run, "--runtime=ehat", *flags.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        first, (second,) = winner_in(out)["measured"], rows_of(again)
        noise, later = first["noise_ms"], float(second["latency_ms"])
        verdict = (
            "met" if later <= limit else "within the noise" if later <= limit + noise else "over"
        )
        print(
            *(f"{ms:7.2f}" for ms in (limit, first["latency_ms"], noise, later)),
            verdict,
            flush=True,
        )


if __name__ == "__main__":
    run, folder = sys.argv[1], Path(sys.argv[2])
    ehat(f"profile {run} --runtime ehat --output {folder}/profile.csv")
    latencies = [float(row["latency_ms"]) for row in rows_of(folder / "profile.csv")]
    compare_strategies(run, folder, np.percentile(latencies, 40))
    time_winners_again(run, folder, np.percentile(latencies, np.linspace(10, 100, 10)))
