"""A table of docs/reference/results.md: each job at full size, and at half the FLOPs.

    python -m tools.encoder_study DATA OUTPUT [JOB ...]

DATA holds glue/STS-B, wnut17 and squad. Training and the search see no row that is reported.
"""

import json
import sys
import time
from pathlib import Path

import yaml

import ehat
from ehat.data.readers.table import read_table
from ehat.data.readers.tag_files import read_sentences
from ehat.storage.files import write_records

EXAMPLES = Path(__file__).parents[1] / "examples"
WNUT = "wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"
PAIR = ["sentence1", "sentence2"]


def embed_files(data, folder):
    """Every eighth training pair validates. The others' sentences are the plain text."""
    columns = [*PAIR, "score"]
    table = read_table(data / "glue/STS-B/train.tsv", [[name] for name in columns])
    rows = [row.values for row in table]
    write_records(folder / "pairs.csv", (dict(zip(columns, x, strict=True)) for x in rows[::8]))
    texts = (text for number, row in enumerate(rows) if number % 8 for text in row[:2])
    (folder / "texts.txt").write_text("\n".join(dict.fromkeys(texts)), encoding="utf-8")
    return folder / "texts.txt", folder / "pairs.csv", data / "glue/STS-B/dev.tsv"


def tag_files(data, folder):
    return [data / "wnut17" / name for name in WNUT]


def multilabel_files(data, folder):
    """A sentence's labels are the types of its entities."""
    for name in WNUT:
        rows = (
            {"text": " ".join(words), "labels": sorted({tag[2:] for tag in tags} - {""})}
            for words, tags, _ in read_sentences(data / "wnut17" / name, ["tokens"], ["tags"])
        )
        write_records(folder / f"{name}.jsonl", rows)
    return [folder / f"{name}.jsonl" for name in WNUT]


def rerank_files(data, folder):
    """No article is in two parts. One question of each paragraph is asked in the last two."""
    train, held_out = (
        json.loads((data / "squad" / name).read_bytes())["data"]
        for name in ("dev-v2.0-half.json", "xquad.en.json")
    )
    titles = {article["title"] for article in train}
    held_out = [article for article in held_out if article["title"] not in titles]
    parts = {"train": train, "valid": held_out[:4], "test": held_out[4:]}
    for paragraph in (p for article in held_out for p in article["paragraphs"]):
        del paragraph["qas"][1:]
    for name, articles in parts.items():
        (folder / f"{name}.json").write_text(json.dumps({"data": articles}))
    return [folder / f"{name}.json" for name in parts]


JOBS = {
    "embed": embed_files,
    "tag": tag_files,
    "rerank": rerank_files,
    "multilabel": multilabel_files,
}


def study(job, data, folder):
    folder.mkdir(parents=True, exist_ok=True)
    train, valid, test = JOBS[job](data, folder)
    recipe = yaml.safe_load((EXAMPLES / f"{job}.yaml").read_text())
    source, run = recipe["model_name_or_path"], folder / "run"
    columns = {"text_columns": PAIR} if job == "embed" else {}
    files = {"train_file": [train], "validation_file": valid, **columns}
    config = ehat.TrainingConfig.of(recipe | {"output_dir": run, "overwrite": True})
    start = time.perf_counter()
    ehat.train(source, ehat.RunOptions.of(recipe | files), config, teacher=recipe.get("teacher"))
    minutes = (time.perf_counter() - start) / 60

    reported = ehat.RunOptions(validation_file=test, **columns)
    (full,) = ehat.evaluate(run, reported)
    limits = ehat.Limits(max_flops=full.flops / 2 * 1.001)  # a norm's few do not halve
    best = ehat.search(run, folder / "search", None, limits, overwrite=True).subnet
    results = {"full": full, "half": ehat.evaluate(run, reported, subnets=[best])[0]}
    if job in ("embed", "rerank"):  # the others learn labels that their source lacks
        (results["source"],) = ehat.evaluate(source, reported)
    print(f"\n{job}: {minutes:.1f} minutes of training")
    for name, result in results.items():
        scores = ", ".join(f"{key} {value:.4f}" for key, value in result.scores.items())
        print(f"  {name} ({result.subnet}, {result.flops_share:.0%}): {scores}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[3:] or JOBS:
        study(name, Path(sys.argv[1]), Path(sys.argv[2], name))
