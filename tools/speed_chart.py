"""Draws the README's chart from the file that `pytest --benchmark --rows_json=FILE` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CASES = {
    "step": "Training BERT-base",
    "step_without_padding": "Training BERT-base, no padding",
    "gpt_step": "Training GPT-2",
    "llama_step": "Training SmolLM2-135M",
    "translation_step": "Training HAT",
    "scoring": "Scoring a subnet of BERT-base",
    "translation_latency": "Translating a sentence with HAT",
}


def draw(rows, machine, output):
    gains = {row["case"]: row["gain"] for row in json.loads(rows.read_text())}
    bars = {label: gain for case, label in CASES.items() if (gain := gains.get(f"{case} fp32"))}
    figure = Figure((8, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()), 0.6, color="#1f6fb4")
    axes.bar_label(drawn, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(xlabel="Times as fast as plain PyTorch slicing, in one interleaved run", xmargin=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Supernets in fp32 on {machine}")
    figure.savefig(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("machine", help="for the title")
    parser.add_argument("--output", type=Path, default=Path("docs/speed.png"))
    draw(**vars(parser.parse_args()))
