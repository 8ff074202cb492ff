"""The tables of docs/compress.md. It takes four hours, and skips the parts that OUTPUT has.

    python -m tools.compress_study DATA OUTPUT [PART ...]

DATA holds glue, wnut17 and wikitext-2. A part is a job, a job with -peer, targets, labelled, or
shapes.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import ehat
from bench.machine import describe
from ehat.files import read_own, write_json, write_records
from ehat.searching.latency.profile_csv import read_profile

from . import peer
from .jobs import JOBS, Job, columns, sst2_rows

_PRETRAINED, _LABELLED_ROWS, _LEAST_WORDS = "sentence-transformers/all-MiniLM-L6-v2", 2000, 15
data, output = map(Path, sys.argv[1:3])


def ehat_command(*words: object) -> float:
    """Its minutes, in a process of its own."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ehat", *map(str, words)], check=True)
    return (time.perf_counter() - start) / 60


def compress(name: str, job: Job, *flags: object) -> float:
    file = output / f"{name}.txt"
    file.write_text("\n".join(job.texts(data)), encoding="utf-8")
    budget = ["--minutes", job.minutes] * (job.minutes != 20)
    return ehat_command(
        "compress", job.model, "--data", file, "--output_dir", output / name, *budget, *flags
    )


def length_of(name: str) -> int:
    return int(read_profile(output / name / "profile.csv").conditions["length"])


def measured(name: str, job: Job, folder: Path) -> dict[str, object]:
    """The speed-up, as a new process times it, and what each scored row gave."""
    words = job.loader.__name__, str(length_of(name)), job.model, str(folder)
    timed = subprocess.check_output([sys.executable, "-m", f"{__package__}.timing", *words])
    return {"speedup": json.loads(timed)[1], "rows": job.rows(str(folder), data).tolist()}


def ours(name: str, job: Job, speedup: float, *flags: str) -> dict[str, object]:
    anew = ["--overwrite"] * (speedup == job.speedup)  # or a rerun would seem quicker
    minutes, target = compress(name, job, "--speedup", speedup, *anew, *flags), f"{speedup:g}x"
    shape = str(ehat.load_subnet(output / name / f"search-{target}/best.json"))
    return {"minutes": minutes, "shape": shape, **measured(name, job, output / name / target)}


def theirs(name: str) -> dict[str, object]:
    job, folder = JOBS[name], output / f"{name}-peer"
    done = peer.run(job, job.texts(data), length_of(name), job.minutes, folder)
    return {"minutes": job.minutes, **done, **measured(name, job, folder)}


def quantised() -> dict[str, dict[str, object]]:
    """The source and the result in int8, each against the source in fp32, in ONNX Runtime."""
    minutes = compress("sst2", job := JOBS["sst2"], "--speedup", 2, "--quantize", "int8")
    ehat_command(
        "export", job.model, "--quantize", "int8", "--output_dir", output / "int8", "--overwrite"
    )
    files = "int8/model.onnx", "int8/model_quantized.onnx", "sst2/2x-int8/model_quantized.onnx"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(output / file, options) for file in files]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    texts, labels = columns(data / "glue/SST-2/dev.tsv", "sentence", "label")

    def answer(session: onnxruntime.InferenceSession, ids: list[int]) -> tuple[int, float]:
        inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)}
        start = time.perf_counter()
        return int(session.run(None, inputs)[0].argmax()), time.perf_counter() - start

    timed, rows = [2000] * length_of("sst2"), tokenizer(texts)["input_ids"]
    times = np.array(
        [[[answer(own, timed) for _ in range(2)][1][1] for own in sessions] for _ in range(200)]
    )
    shape = str(ehat.load_subnet(output / "sst2/search-2x-int8/best.json"))
    found = {}
    for place, name in (1, "source in int8"), (2, "2x in int8"):
        right = [
            answer(sessions[place], ids)[0] == int(x) for ids, x in zip(rows, labels, strict=True)
        ]
        found[name] = {"speedup": float(np.median(times[:, 0] / times[:, place])), "rows": right}
    found[name] |= {"minutes": minutes, "shape": shape}
    return found


def labelled() -> dict[str, object]:
    rows = zip(*columns(data / "glue/SST-2/train.tsv", "sentence", "label"), strict=True)
    longer = [{"text": text, "label": x} for text, x in rows if len(text.split()) >= _LEAST_WORDS]
    write_records(file := output / "labelled.csv", random.Random(0).sample(longer, _LABELLED_ROWS))
    folder = output / "labelled"
    minutes = ehat_command(
        "compress",
        _PRETRAINED,
        "--data",
        file,
        "--speedup",
        2,
        "--output_dir",
        folder,
        "--overwrite",
    )
    ehat.export(folder / "learned", folder / "teacher", overwrite=True)
    job = JOBS["sst2"]._replace(model=str(folder / "teacher"))
    result = {"minutes": minutes, **measured("labelled", job, folder / "2x")}
    return {"source": {"rows": sst2_rows(job.model, data).tolist()}, "eHAT": result}


def results_of(part: str) -> dict[str, object]:
    if part == "targets":
        return {f"{x}x": ours("sst2", JOBS["sst2"], x) for x in (1.5, 3)} | quantised()
    if part == "shapes":
        return {"any shape": ours(part, JOBS["sst2"], 2, "--any_shape")}
    if part == "labelled":
        return labelled()
    if part.endswith("-peer"):
        return {"peer": theirs(part.removesuffix("-peer"))}
    job = JOBS[part]
    return {
        "eHAT": ours(part, job, job.speedup),
        "source": {"rows": job.rows(job.model, data).tolist()},
    }


def show(part: str) -> None:
    """The error is that of the difference from eHAT's score, by a paired bootstrap."""
    stored = read_own(output / f"{part}.json")
    name = own if (own := part.removesuffix("-peer")) in JOBS else "sst2"
    job, beside = JOBS[name], stored
    if "eHAT" not in stored["results"]:
        beside = read_own(output / f"{name}.json")
    base, rng = np.array(beside["results"]["eHAT"]["rows"]), np.random.default_rng(0)
    print(f"{part}, on {stored['machine']}")
    for side, result in stored["results"].items():
        rows, draws = np.array(result.pop("rows")), rng.integers(len(base), size=(1000, len(base)))
        error = np.std([job.score(rows[own]) - job.score(base[own]) for own in draws])
        print(f"  {side}: {job.score(rows):.4f} ± {error:.4f}", result, flush=True)


output.mkdir(parents=True, exist_ok=True)
for part in sys.argv[3:] or [
    *(x + end for x in JOBS for end in ("", "-peer")),
    "targets",
    "labelled",
    "shapes",
]:
    if not (file := output / f"{part}.json").exists():
        write_json(file, {"machine": describe(), "results": results_of(part)})
    show(part)
