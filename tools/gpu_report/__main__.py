"""`make gpu-report`: checks and times eHAT on the GPU, in parts that take three minutes at most.

By default it runs the first part: the checks, and BERT-base's small and large step. Each part needs
no other, and writes the digest anew, so that losing the machine loses only the part in hand. It
uses the Python that runs it, and needs no network and no installation. Without a GPU it rehearses
on the CPU, with tiny sizes.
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

PART_S = 170  # which leaves time to stop what is late
TUNER_START_S = 10  # for its imports, which come before its limit begins
SHARDS = max((os.cpu_count() or 1) // 4, 1)
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
SANITIZED = (
    "linear_",
    "attention_",
    "fixed_",
    "add_",
    "layer_norm_",
    "cross_entropy_",
    "cast_operands_",
    "decode_",
)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def build(run):
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    run.command("build", "C++", command, NVCC="none")  # apart, so that nvcc may fail
    run.command("build", "CUDA C++", command)


def warming(run, part, shards):
    """Jobs that fill Triton's cache with what a part will launch."""
    return [partial(run.warm, part, shard, shards) for shard in range(shards if run.on_gpu else 0)]


def first(run):
    """Triton needs neither extension, so the checks do not wait for them. The steps then have the
    card to themselves."""
    checks = [partial(run.cases, "check", shard, 3 * SHARDS) for shard in range(3 * SHARDS)]
    with run.share(0.6):
        together(partial(build, run), *checks, *warming(run, "bert", SHARDS + 2))
    run.cases("bert")


def steps(run):
    with run.share(0.45):
        together(partial(build, run), *warming(run, "steps", 3 * SHARDS))
    run.cases("steps")


def after_building(work, run):
    with run.share(0.5):
        build(run)
    work(run)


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
    paths = ["tests/training/test_train_step.py"]
    paths += ["tests/training/test_tiers.py", "tests/training/test_replay.py"]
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
        names = "|".join(digest.slowest_ehat_kernels(run.rows()) or ["linear_forward_kernel"])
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


PARTS = {
    "first": first,
    "llama": lambda run: run.cases("llama"),
    "llama_cut": lambda run: run.cases("llama_cut"),
    "steps": steps,
    "tune": tune,
    "tests": partial(after_building, tests),
    "ncu": ncu,
    "cpu": partial(after_building, lambda run: run.cases("cpu")),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    default = os.environ.get("OUT") or ROOT / "build" / "gpu-report"
    parser.add_argument("--output_dir", type=Path, default=default)
    parser.add_argument("--limit_s", type=float, default=PART_S, help="for each part")
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "all"], default=["first"])
    args = parser.parse_args(argv)
    parts, machine = [*PARTS] if "all" in args.only else args.only, describe_machine()
    run = Run(args.output_dir.resolve(), machine["card"] is not None)
    for part in parts:
        print(f"{part}: started", flush=True)
        run.forget("build", *(("check", "bert") if part == "first" else (part,)))
        run.deadline = time.time() + args.limit_s
        PARTS[part](run)
        text = digest.summary(machine, rows := run.rows())
        (run.folder / "gpu-report.md").write_text(text + digest.logs(rows), encoding="utf-8")
        print(text, flush=True)
    print(f"The logs and all results are in {run.folder}.")
    if remaining := [part for part in PARTS if part not in parts]:
        print(f'Each other part runs alone, as ARGS="--only PART": {", ".join(remaining)}.')
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
