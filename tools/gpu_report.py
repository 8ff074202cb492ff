"""`make gpu-report`: builds, checks, tests and times eHAT on the GPU, and writes one report.

It uses the Python that runs it, and needs no network and no installation. Each part has a time
limit, and a part that fails does not stop the rest. Without a GPU it rehearses on the CPU.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
# Compiling dominates the tests, so they run as several processes at once.
TEST_SHARDS = {
    "linear": ["tests/kernels/test_linear.py"],
    "attention": ["tests/kernels/test_attention.py"],
    "sublayers": ["tests/kernels/test_sublayers.py", "tests/kernels/test_modules.py"],
    "other ops": [
        f"tests/kernels/test_{name}.py"
        for name in ("layer_norm", "embedding", "dropout", "adamw", "memory", "errors")
    ],
    "cross-entropy": ["tests/kernels/test_cross_entropy.py"],
    "models": ["tests/models"],
    "graphs": ["tests/training/test_replay.py"],
    "CUDA C++": ["tests/gpu/test_cuda_source.py", "tests/gpu/test_launches.py"],
}


def run_part(name, arguments, limit_s, **settings):
    print(f"{name}: started", flush=True)
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as child:
        try:
            output = child.communicate(timeout=limit_s)[0]
            status = "passed" if child.returncode == 0 else f"failed with status {child.returncode}"
        except subprocess.TimeoutExpired:
            output, status = interrupt(child), f"stopped at its limit of {limit_s:.0f} s"
    print(f"{name}: {status}", flush=True)
    output = output.replace(str(ROOT), ".").replace(sys.prefix, "<python>")
    seconds = round(time.monotonic() - started, 1)
    return {"name": name, "status": status, "seconds": seconds, "output": output[-20_000:]}


def interrupt(child):
    """Ctrl-C first, so that pytest still reports what it has finished."""
    os.killpg(child.pid, signal.SIGINT)
    try:
        return child.communicate(timeout=8)[0]
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return child.communicate()[0]


def describe_machine():
    def output_of(*command):
        try:
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
        except FileNotFoundError:
            return ""

    def version_of(package):
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    cards = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    card, _, driver = cards.partition("\n")[0].partition(", ")
    nvcc = re.search(r"release ([\d.]+)", output_of("nvcc", "--version"))
    return {
        "card": card if driver else None,
        "driver": driver or None,
        "nvcc": nvcc and nvcc[1],
        "python": platform.python_version(),
        **{name: version_of(name) for name in ("torch", "triton", "transformers", "accelerate")},
        "date": datetime.now(UTC).strftime("%Y-%m-%d"),
    }


def write_report(folder, report):
    card = report["machine"]["card"] or "no GPU (a rehearsal on the CPU, which measures nothing)"
    lines = [f"# GPU report: {card}", ""]
    lines += [", ".join(f"{key} {value}" for key, value in report["machine"].items() if value), ""]
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {p['name']} | {p['status']} | {p['seconds']} |" for p in report["parts"]]
    for part in report["parts"]:
        lines += ["", f"## {part['name']}", "", "````", part["output"].strip(), "````"]
    (folder / "gpu-report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "gpu-report.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=ROOT / "build" / "gpu-report")
    parser.add_argument("--limit_s", type=float, default=460, help="for the whole report")
    args = parser.parse_args()
    folder, deadline = args.output_dir.resolve(), time.monotonic() + args.limit_s
    folder.mkdir(parents=True, exist_ok=True)
    report = {"machine": describe_machine(), "parts": [], "benchmarks": []}
    on_gpu = report["machine"]["card"] is not None

    def stage(share_of_rest, parts, **settings):
        limit_s = max(deadline - time.monotonic(), 1) * share_of_rest
        with ThreadPoolExecutor(len(parts)) as pool:
            report["parts"] += pool.map(lambda p: run_part(*p, limit_s, **settings), parts.items())
        write_report(folder, report)

    def benchmark(share_of_rest, name, *selection):
        rows = folder / "rows.json"
        options = ["--benchmark", f"--rows_json={rows}", "--benchmark-quiet", *selection]
        stage(
            share_of_rest, {f"benchmarks: {name}": PYTEST + options + ["--rehearse"] * (not on_gpu)}
        )
        if rows.exists():
            report["benchmarks"] += json.loads(rows.read_text())
            rows.unlink()

    # Apart, so that a failure of nvcc leaves the other back ends to be tested.
    build = ["setup.py", "-q", "build_ext", "--inplace"]
    stage(0.2, {"build: C++": build}, NVCC="none")
    stage(0.2, {"build: CUDA C++": build})
    # The headline comes first, in case time runs out.
    benchmark(0.4, "training step", "bench/test_step.py", "-k", "not fp32 and not padding")

    # A rehearsal only collects the tests: `make test` runs the same ones in the interpreter.
    chosen = ["-m", "gpu"] if on_gpu else ["--collect-only", "-q"]
    chosen += ["-n", "2"] if on_gpu and find_spec("xdist") else []
    tests = {f"tests: {name}": [*PYTEST, *chosen, *paths] for name, paths in TEST_SHARDS.items()}
    stage(0.75, {"ehat check": ["-m", "ehat", "check"], **tests}, OMP_NUM_THREADS="1")
    benchmark(0.4, "HAT and GPT", "bench/test_generators.py", "-k", "bf16")
    ops = "(test_ops or memory) and not fp32 and not head_sizes or embedding or adamw"
    benchmark(0.9, "ops and memory", "-k", ops)

    write_report(folder, report)
    print(f"Wrote gpu-report.md and gpu-report.json in {folder}")
    return any(part["status"] != "passed" for part in report["parts"])


if __name__ == "__main__":
    sys.exit(main())
