"""Draws the README's chart from the file that `pytest --benchmark --rows_json=FILE` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CASES = {
    "step": "Training step",
    "step_without_padding": "The same, all sequences 128 long",
    "step_against_compile": "Training step, against torch.compile",
    "scoring": "Scoring a subnet",
}
COLOURS = {"fp32": "#1f6fb4", "bf16": "#e08a1e"}


def draw(rows, machine, output):
    gains = {row["case"]: row["gain"] for row in json.loads(rows.read_text())}
    cases = {case: label for case, label in CASES.items() if f"{case} fp32" in gains}
    figure = Figure((8, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for offset, (dtype, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
        bars = {
            place + offset: gains[f"{case} {dtype}"]
            for place, case in enumerate(cases)
            if f"{case} {dtype}" in gains
        }
        drawn = axes.barh(list(bars), list(bars.values()), 0.36, color=colour, label=dtype)
        axes.bar_label(drawn, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(cases)), cases.values())
    axes.set(xlabel="Times as fast as plain PyTorch slicing, in one interleaved run", xmargin=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"BERT-base supernet on {machine}")
    figure.savefig(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("machine", help="for the title")
    parser.add_argument("--output", type=Path, default=Path("docs/speed.png"))
    draw(**vars(parser.parse_args()))
