"""SmolLM2-135M at three sizes: one supernet of eHAT's against Minitron's recipe.

Usage: python -m tools.llama_study DATA OUTPUT, where DATA holds wikitext-2/ and multi30k/. A side
whose results are already in OUTPUT is not run again.
"""

import argparse
import json
from importlib import import_module
from pathlib import Path

from . import setup

SIDES = "minitron", "supernet"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="of training, for each side")
    parser.add_argument("--test_blocks", type=int, default=20, help="spread evenly over test.txt")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    texts, rows = setup.read_texts(args.data, args.test_blocks), []
    for side in args.sides:
        if not (file := args.output / f"{side}.json").exists():
            results = []
            for row in import_module(f".{side}", __package__).run(texts, args.minutes, args.output):
                print(row, flush=True)
                results.append(row)
            file.write_text(json.dumps(results), encoding="utf-8")
        rows += json.loads(file.read_bytes())
    print("| Size | Method | Shape | Parameters | " + " | ".join(texts.tests) + " |")
    for row in sorted(rows, key=lambda row: -row["share"]):
        shape = setup.Shape(*row["shape"])
        cells = f"{row['share']:.0%}", row["method"], tuple(shape), f"{shape.parameters():,}"
        print("", *cells, *(f"{row[name]:.1f}" for name in texts.tests), "", sep=" | ")


main()
