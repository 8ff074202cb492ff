"""The results of docs/reference/results.md. It skips the runs that OUTPUT has.

    python -m tools.compress_study DATA OUTPUT [JOB:SIDE:TARGET:MINUTES ...]

DATA holds glue, wnut17, wikitext-2 and assin. The jobs are sst2, ner, embed, llama and assin. A
side is any (shape), ordinary, peer, int8 or trimmed. Its target is a speed-up, or for the last a
size in MB.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench.machine import describe
from ehat.storage.files import read_ehat_json, write_json

from . import in_onnx, peer
from .jobs import JOBS, Job, divergence

_FLAGS = {
    "any": ["--any_shape", "--speedup"],
    "ordinary": ["--speedup"],
    "int8": ["--quantize", "int8", "--speedup"],
    "trimmed": ["--trim_vocabulary", "--any_shape", "--size_mb"],
}
_RUNS = [f"{job}:{side}:2:5" for job in ("sst2", "ner", "embed") for side in ("any", "peer")]


def compress(job: Job, data: Path, folder: Path, flags: list[str]) -> dict[str, object]:
    """In a process of its own."""
    (file := folder.with_suffix(".txt")).write_text("\n".join(job.texts(data)), encoding="utf-8")
    command = [sys.executable, "-m", "ehat", "compress", job.model, "--data", str(file), *flags]
    start = time.perf_counter()
    child = subprocess.Popen([*command, "--output_dir", str(folder), "--overwrite"])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"ehat compress failed for {folder}")
    (search,) = folder.glob("search-*")
    results = read_ehat_json(search / "results.json")
    return {
        "minutes": (time.perf_counter() - start) / 60,
        "peak_gb": usage.ru_maxrss / 1e6,
        "export": str(folder / search.name.removeprefix("search-")),
        "megabytes": results["rows"][-1]["megabytes"],
        "shape": results["rows"][-1]["subnet"],
    }


def run(name: str, data: Path, output: Path) -> dict[str, object]:
    job_name, side, target, minutes = name.split(":")
    job, folder = JOBS[job_name], output / name.replace(":", "-").replace(".", "_")
    length = job.usual_length(data)
    if side == "peer":
        done = peer.run(job, job.texts(data), length, float(target), float(minutes), folder)
        done |= {"minutes": float(minutes), "export": str(folder)}
    else:
        flags = [*_FLAGS[side], target, "--minutes", minutes, "--length", str(length)]
        done = compress(job, data, folder, flags)
    export = str(done.pop("export"))
    if side == "int8":
        return done | in_onnx.measured(job, data, Path(export), length, output / "source-onnx")
    words = job.loader.__name__, str(length), job.model, export
    timed = subprocess.check_output([sys.executable, "-m", f"{__package__}.timing", *words])
    done |= {"speedup": json.loads(timed)[1], "divergence": divergence(job, export, data)}
    return done | {"rows": job.rows(export, data).tolist()}


def show(name: str, stored: dict[str, object], source_rows: np.ndarray) -> None:
    """The error is that of the difference from the source's score, by a paired bootstrap."""
    score, rows = JOBS[name.split(":")[0]].score, np.array(stored.pop("rows"))
    draws = np.random.default_rng(0).integers(len(rows), size=(1000, len(rows)))
    error = np.std([score(rows[drawn]) - score(source_rows[drawn]) for drawn in draws])
    scores = f"{score(rows):.4f} ± {error:.4f}, against the source's {score(source_rows):.4f}"
    print(f"{name}: {scores}", stored, flush=True)


def main() -> None:
    data, output = map(Path, sys.argv[1:3])
    output.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or _RUNS:
        job_name = name.split(":")[0]
        if not (file := output / f"{name}.json").exists():
            write_json(file, {"machine": describe(), **run(name, data, output)})
        if not (source := output / f"{job_name}.json").exists():
            job = JOBS[job_name]
            write_json(source, {"rows": job.rows(job.model, data).tolist()})
        show(name, read_ehat_json(file), np.array(read_ehat_json(source)["rows"]))


if __name__ == "__main__":
    main()
