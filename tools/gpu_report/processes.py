"""Runs the report's child processes, and keeps each result as a line of JSON, as it comes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKER = [sys.executable, "-m", "tools.gpu_report.worker"]
_GRACE_S = 5


def append(path, **row):
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


class Run:
    def __init__(self, folder, on_gpu):
        self.folder, self.on_gpu, self.deadline = folder, on_gpu, time.time()
        self._results = folder / "results.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._results.touch()

    def forget(self, *parts):
        """Parts that run again replace their rows, and leave those of the others."""
        kept = [row for row in self.rows() if row.get("part") not in (None, *parts)]
        self._results.write_text("".join(json.dumps(row) + "\n" for row in kept))

    def rows(self):
        lines = self._results.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @contextmanager
    def share(self, fraction):
        """Gives the block so much of the time that is left. What it does not use stays."""
        end, now = self.deadline, time.time()
        self.deadline = now + fraction * (end - now)
        try:
            yield
        finally:
            self.deadline = end

    def has(self, program, part):
        if not (path := self.on_gpu and shutil.which(program)):
            append(self._results, part=part, case=program, skipped="it needs that and a GPU")
        return path

    def command(self, part, case, command, **variables):
        start = time.time()
        problem, log = self._child(command, variables)
        outcome = {"error": problem} if problem else {}
        seconds = round(time.time() - start, 1)
        append(self._results, part=part, case=case, seconds=seconds, log=log, **outcome)

    def warm(self, part, shard, shards):
        self._child([*WORKER, part, "--once", "--shard", str(shard), str(shards)], {})

    def cases(self, part, shard=0, shards=1):
        """A case that ends its process runs again with blocking launches, which name the faulty
        one. A new process then takes the cases after it."""
        command = [*WORKER, part, "--results", str(self._results), "--deadline", str(self.deadline)]
        command, met = [*command, "--shard", str(shard), str(shards)], []
        while True:
            problem, log = self._child([*command, "--skip", *met], {})
            if not problem:
                return
            started = [row for row in self.rows() if row.get("started") == [part, shard]]
            case = started[-1]["case"] if len(started) > len(met) else None
            append(self._results, part=part, case=case or "start-up", error=problem, log=log)
            if case is None or time.time() >= self.deadline:
                return
            met = [row["case"] for row in started]
            again = [*WORKER, part, "--case", case]
            self.command(part, f"{case}, blocking", again, CUDA_LAUNCH_BLOCKING="1")

    def _child(self, command, variables):
        """What went wrong, if anything, and the end of the output."""
        variables |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        variables |= {} if self.on_gpu else {"TRITON_INTERPRET": "1"}
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as child:
            try:
                output = child.communicate(timeout=max(self.deadline - time.time(), 0.1))[0]
                problem = f"ended with status {child.returncode}" if child.returncode else None
            except subprocess.TimeoutExpired:
                output, problem = _interrupt(child), "stopped at its deadline"
        return problem, output.replace(sys.prefix, "<python>").replace(str(ROOT), ".")[-20_000:]


def _interrupt(child):
    """Ctrl-C first, so that pytest still reports what it has finished."""
    os.killpg(child.pid, signal.SIGINT)
    try:
        return child.communicate(timeout=_GRACE_S)[0]
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return child.communicate()[0]
