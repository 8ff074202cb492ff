"""`make gpu-report`: builds, checks and times eHAT on the GPU, and ends with a digest.

It uses the Python that runs it, and needs no network and no installation. Each part has its own
processes and a deadline, and one that fails does not stop the rest. Without a GPU it rehearses on
the CPU, with tiny sizes.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from . import digest
from .processes import ROOT, WORKER, Run

# Each part's seconds. What one does not use goes to the next.
PARTS = {"build": 85, "check": 60, "steps": 135, "tune": 70, "tests": 130, "ncu": 30, "cpu": 50}
TUNER_START_S = 10  # for its imports, which come before its limit begins
SHARDS = max((os.cpu_count() or 1) // 4, 1)
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
SANITIZED = ("linear_", "attention_", "layer_norm_", "cross_entropy_", "twins_", "decode_")


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def build(run, others):
    """Meanwhile, the other cores fill Triton's cache with what the later parts will launch."""

    def extensions():
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        run.command("build", "C++", command, NVCC="none")  # apart, so that nvcc may fail
        run.command("build", "CUDA C++", command)

    warmed = [part for part in ("check", "steps") if part in others and run.on_gpu]
    shards = [(part, shard) for part in warmed for shard in range(SHARDS)]
    together(extensions, *(partial(run.warm, part, shard, SHARDS) for part, shard in shards))


def tune(run):
    """The table goes to the report's folder, and not to the user's cache."""
    if run.has("nvidia-smi", "tune"):
        limit_s = max(run.deadline - time.time() - TUNER_START_S, 1)
        command = [sys.executable, "-m", "ehat", "tune", "--limit_s", str(limit_s)]
        run.command("tune", "ehat tune", [*command, "--output", str(run.folder / "tiles.json")])


def tests(run):
    """A rehearsal only collects them: `make test` runs the same ones in the interpreter."""
    chosen = ["-m", "gpu"] if run.on_gpu else ["--collect-only", "-q", "-m", "replay"]
    chosen += ["-n", str(3 * SHARDS)] if run.on_gpu and find_spec("xdist") else []
    paths = ["tests/training/test_tiers.py", "tests/training/test_replay.py"]
    paths += ["tests/training/test_replayed_heads.py", "tests/gpu", "tests/models", "tests/kernels"]
    paths += ["tests/fidelity/test_llama.py"]
    jobs = [partial(run.command, "tests", "pytest", PYTEST + chosen + paths, OMP_NUM_THREADS="1")]
    for tool in ("memcheck", "racecheck") if run.has("compute-sanitizer", "tests") else ():
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += [word for name in SANITIZED for word in ("--kernel-name", f"kns={name}")]
        command += [*WORKER, "check", "--once", "--case", "own kernels, bf16"]
        jobs.append(
            partial(run.command, "tests", tool, command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        )
    together(*jobs)


def ncu(run):
    if run.has("ncu", "ncu"):
        names = "|".join(digest.slowest_own_kernels(run.rows()) or ["linear_forward_kernel"])
        command = ["ncu", "--clock-control", "none", "--kernel-name", f"regex:^({names})$"]
        command += ["--launch-count", "60", "--print-summary", "per-kernel"]
        command += ["--section", "SpeedOfLight", "--section", "Occupancy"]
        run.command("ncu", names, [*command, *WORKER, "check", "--once", "--case", "a large layer"])


def describe_machine():
    def output_of(*command):
        if shutil.which(command[0]) is None:
            return ""
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    cards = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    card, _, driver = cards.partition("\n")[0].partition(", ")
    nvcc = re.search(r"release ([\d.]+)", output_of("nvcc", "--version"))
    versions = {package.name: package.version for package in distributions()}
    return {
        "card": card if driver else None,
        "driver": driver or None,
        "nvcc": nvcc and nvcc[1],
        "python": platform.python_version(),
        **{name: versions.get(name) for name in ("torch", "triton", "transformers")},
        "cores": os.cpu_count(),
        "date": datetime.now(UTC).strftime("%Y-%m-%d"),
    }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    default = os.environ.get("OUT") or ROOT / "build" / "gpu-report"
    parser.add_argument("--output_dir", type=Path, default=default)
    parser.add_argument("--limit_s", type=float, default=sum(PARTS.values()), help="for all of it")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="these, after the build")
    args = parser.parse_args(words)
    parts = {name: s for name, s in PARTS.items() if name in ["build", *(args.only or PARTS)]}
    machine = describe_machine()
    run = Run(args.output_dir.resolve(), machine["card"] is not None)
    work = {
        "build": partial(build, run, parts),
        "check": partial(
            together, *(partial(run.cases, "check", i, SHARDS) for i in range(SHARDS))
        ),
        "tune": partial(tune, run),
        "tests": partial(tests, run),
        "ncu": partial(ncu, run),
    }
    end = time.time() + args.limit_s
    for place, (part, seconds) in enumerate(parts.items()):
        print(f"{part}: started", flush=True)
        share = seconds / sum(list(parts.values())[place:])
        run.deadline = time.time() + (end - time.time()) * share
        work.get(part, partial(run.cases, part))()

    rows = run.rows()
    text = digest.summary(machine, rows)
    (run.folder / "gpu-report.md").write_text(text + digest.logs(rows), encoding="utf-8")
    print(f"{text}\nThe logs and all results are in {run.folder}.")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
