"""The encoder-decoders' results in docs/reference/results.md. It skips the runs that OUTPUT has.

    python -m tools.seq2seq_study DATA OUTPUT [JOB:SIDE:SPEEDUP:MINUTES ...]

DATA holds multi30k and glue. The jobs are t5 and mnli, and a side is ordinary, any (shape) or, for
t5, peer. No side sees a label.
"""

import csv
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from bench.machine import describe
from ehat.evaluation.text_metrics import text_score
from ehat.storage.files import read_ehat_json, write_json, write_records

from . import peer, serving
from .serving import BART, PREFIX, T5, load, speedup

_RUNS = ["t5:ordinary:1.5:20", "t5:peer:1.5:20", "mnli:any:2:20"]
_CLASSES = ["contradiction", "neutral", "entailment"]


def lines(data: Path, name: str) -> list[str]:
    return (data / "multi30k" / name).read_text(encoding="utf-8").splitlines()


def mnli(data: Path, name: str) -> list[list[str]]:
    with (data / "glue" / "MNLI" / name).open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [[row["sentence1"], row["sentence2"], row["gold_label"]] for row in rows]


def compress(model: str, file: Path, folder: Path, flags: list[str]) -> dict[str, object]:
    command = [sys.executable, "-m", "ehat", "compress", model, "--data", str(file), *flags]
    start = time.perf_counter()
    subprocess.run([*command, "--output_dir", str(folder), "--overwrite"], check=True)
    (search,) = folder.glob("search-*")
    return {
        "minutes": (time.perf_counter() - start) / 60,
        "export": str(folder / search.name.removeprefix("search-")),
        "shape": read_ehat_json(search / "results.json")["rows"][-1]["subnet"],
    }


def answers(job: str, name: str, data: Path) -> list[object]:
    """The test set's translations, or its logits."""
    if job == "mnli":
        pairs = [row[:2] for row in mnli(data, "dev_matched.tsv")]
        return serving.entailments(load(name, "SequenceClassification"), pairs).tolist()
    ids = serving.translations(load(name), lines(data, "test_2016_flickr.en"))
    return transformers.AutoTokenizer.from_pretrained(T5).batch_decode(
        ids, skip_special_tokens=True
    )


@torch.no_grad()
def measured_speedup(job: str, export: str, data: Path) -> float:
    if job == "t5":
        return speedup(*(serving.one_translation(load(name)) for name in (T5, export)), seconds=15)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(BART), mnli(data, "train.tsv")
    batches = [tokenizer(*row[:2], return_tensors="pt") for row in rows]
    batch = sorted(batches, key=lambda x: x.input_ids.size(1))[len(rows) // 2]
    source, result = (load(name, "SequenceClassification") for name in (BART, export))
    return speedup(lambda: source(**batch), lambda: result(**batch), seconds=15)


def run(name: str, data: Path, output: Path) -> dict[str, object]:
    (job, side, target, minutes), folder = name.split(":"), output / name.replace(":", "-")
    flags = ["--speedup", target, "--minutes", minutes, "--any_shape", str(int(side == "any"))]
    if side == "peer":
        done = peer.run(lines(data, "train.en"), float(target), float(minutes), folder)
    elif job == "t5":
        done = compress(T5, data / "multi30k" / "train.en", folder, [*flags, "--prefix", PREFIX])
    else:
        rows = ({"premise": a, "hypothesis": b} for a, b, _ in mnli(data, "train.tsv"))
        write_records(file := output / "mnli.jsonl", rows)
        done = compress(BART, file, folder, flags)
    export = str(done.pop("export"))
    return done | {
        "speedup": measured_speedup(job, export, data),
        "answers": answers(job, export, data),
    }


def scorer(job: str, given: list[object], data: Path) -> Callable[[np.ndarray], float]:
    """The score on some rows of the test set."""
    if job == "t5":
        bleu = text_score("bleu", given, lines(data, "test_2016_flickr.de"))
        return lambda rows: bleu.of_sum(bleu.counts[rows].sum(0))
    labels = [_CLASSES.index(row[2]) for row in mnli(data, "dev_matched.tsv")]
    is_right = np.argmax(given, 1) == labels
    return lambda rows: float(is_right[rows].mean())


def main() -> None:
    """Each run's difference from the source, and from the run before it, has a paired error."""
    (data, output), earlier = map(Path, sys.argv[1:3]), {}
    output.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or _RUNS:
        job = name.split(":")[0]
        if not (file := output / f"{name}.json").exists():
            write_json(file, {"machine": describe(), **run(name, data, output)})
        if not (source := output / f"{job}.json").exists():
            write_json(source, {"answers": answers(job, T5 if job == "t5" else BART, data)})
        stored = read_ehat_json(file)
        count, score = len(stored["answers"]), scorer(job, stored.pop("answers"), data)
        rivals = {"the source": scorer(job, read_ehat_json(source)["answers"], data)}
        draws = np.random.default_rng(0).integers(count, size=(1000, count))
        print(f"{name}: {score(np.arange(count)):.4f}", stored)
        for other, theirs in (rivals | earlier.get(job, {})).items():
            error = np.std([score(rows) - theirs(rows) for rows in draws])
            print(
                f"  ± {error:.4f}, against {theirs(np.arange(count)):.4f} for {other}", flush=True
            )
        earlier[job] = {name: score}


if __name__ == "__main__":
    main()
