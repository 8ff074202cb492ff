"""`make gpu-report`, rehearsed in pieces. No time is judged."""

import json
import subprocess
import sys
import time

import pytest
import torch
import transformers

import ehat
from ehat.cli import build_parsers
from tools.gpu_report import (
    __main__ as report,
    bert,
    check,
    cpu,
    digest,
    llama,
    llama_cut,
    processes,
    steps,
)

from ..support.backends import HAS_GPU, needs_triton

pytestmark = [needs_triton, pytest.mark.skipif(HAS_GPU, reason="the report runs for real")]

MACHINE = {"card": None}


def rows_of(part, *names):
    cases = part.cases(once=False)
    chosen = [case for name in names for case in cases if case.startswith(name)]
    rows = [{"part": "any", "case": name, **(cases[name]() or {})} for name in chosen]
    return json.loads(json.dumps(rows))


def test_the_checks_pass():
    rows = rows_of(check, "library, bf16", "replay against eager", "an fp16 overflow", "generate")
    assert "| any | 4 | 0 | 0 |" in digest.summary(MACHINE, rows)


def test_training_needs_no_library_that_only_reads_files_or_scores():
    """A machine with a card may have no more than torch, Triton, transformers and accelerate."""
    missing = "chardet", "datasets", "openpyxl", "plotly", "rouge_score", "seqeval"
    program = f"import sys; sys.modules.update(dict.fromkeys({missing})); import ehat; ehat.Trainer"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_side_trains_the_same_model():
    threads = torch.get_num_threads()
    rows = rows_of(bert, "BERT-base, 32 × 384") + rows_of(
        steps, "GPT-2, 2 × 1,024", "decoding, GPT-2"
    )
    rows += rows_of(cpu, next(iter(cpu.cases(False))))
    torch.set_num_threads(threads)
    for step in [*digest._steps(rows).values()][:2]:
        assert list(step["sides"]) == ["replay", "plain", "library", "auto"]
        losses = [side["loss"] for side in step["sides"].values()]
        assert losses == pytest.approx([losses[0]] * 4, rel=0.02)
    text = digest.summary(MACHINE, rows * 100)
    assert "| GPT-2, 2 × 1,024 | replay |" in text and "|  | plain | 1.00× |" in text
    assert len(text) < 10_000


@pytest.mark.parametrize("part", [llama, llama_cut])
def test_the_llamas_peers_train_the_same_model(part):
    rows = rows_of(part, *part.cases(once=False))
    losses = {side: x["loss"] for row in rows for side, x in row.get("sides", {}).items()}
    assert losses == pytest.approx(
        dict.fromkeys(("TrainStep", "plain", "torch.compile"), losses["plain"]), rel=2e-3
    )
    assert "liger_kernel" in rows[-1]["skipped"]


def test_utilisation_is_the_models_flops_over_the_cards_peak():
    """A token takes 6 FLOPs for each of 1.236e9 parameters, and 12 × 2,048² in an attention."""
    with torch.device("meta"):
        model = ehat.SupernetForCausalLM(transformers.LlamaConfig(**llama.SIZES))
    flops = llama.model_flops(model, [(None, {"attention_mask": torch.ones(8, 2048).long()})])
    assert flops == pytest.approx(8 * 2048 * (6 * 1.236e9 + 16 * 12 * 2048**2), rel=1e-3)
    rows = [
        {"part": "llama", "case": side, "step": "1B", "flops": 989e9, "sides": {side: {"ms": ms}}}
        for side, ms in {"TrainStep": 2, "plain": 4}.items()
    ]
    text = digest.summary({"card": "NVIDIA H100 80GB HBM3"}, rows)
    assert (
        "| 1B | TrainStep | 2.00× | 494 | 50% |" in text
        and "|  | plain | 1.00× | 247 | 25% |" in text
    )
    assert "| 494 |  |" in digest.summary({"card": "a card whose peak is unknown"}, rows)


def test_the_first_part_comes_alone_and_each_part_keeps_the_others_results(tmp_path, monkeypatch):
    def cases(run, part, shard=0, shards=1):
        if part == "tests":
            raise KeyboardInterrupt
        left[part] = run.deadline - time.time()
        processes.append(tmp_path / "results.jsonl", part=part, case=str(shard))

    left, folder = {}, f"--output_dir={tmp_path}"
    monkeypatch.setattr(processes.Run, "cases", cases)
    monkeypatch.setattr(report, "build", lambda run: None)
    monkeypatch.setitem(report.PARTS, "tests", lambda run: run.cases("tests"))
    assert report.main([folder]) == 0
    assert left.keys() == {"check", "bert"} and left["check"] < left["bert"] < 180
    with pytest.raises(KeyboardInterrupt):
        report.main([folder, "--only", "llama", "llama", "tests"])
    text = (tmp_path / "gpu-report.md").read_text()
    assert "| bert | 1 | 0 | 0 |" in text and "| llama | 1 | 0 | 0 |" in text


def test_the_tuner_leaves_its_table_in_the_reports_folder(tmp_path, monkeypatch):
    run, commands = processes.Run(tmp_path, on_gpu=True), []
    run.deadline = time.time() + 900
    run._child = lambda command, _: commands.append(command) or (None, "forward, large  93%")
    monkeypatch.setattr(processes.shutil, "which", lambda program: program)
    report.tune(run)
    args = build_parsers()[0].parse_args(commands[0][3:])
    assert (args.command, args.output) == ("tune", str(tmp_path / "tiles.json"))
    assert 0 < args.limit_s < 900
    assert "forward, large  93%" in digest.summary(MACHINE, run.rows())


WORKER = """
import os, sys, time, types
from tools.gpu_report import worker
def crash():
    print("blocking" if os.environ.get("CUDA_LAUNCH_BLOCKING") else "not blocking")
    os._exit(9)
cases = {"crash": crash, "raise": lambda: 1 / 0, "pass": dict, "hang": lambda: time.sleep(999)}
sys.modules["tools.gpu_report.part"] = types.SimpleNamespace(cases=lambda once: cases)
worker.main()
"""


def test_a_crash_costs_one_case_and_a_hang_ends_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "WORKER", [sys.executable, "-c", WORKER])
    run = processes.Run(tmp_path, on_gpu=False)
    run.deadline, child = time.time() + 900, run._child

    def hurried(command, variables):
        """The deadline comes once the last case has begun."""
        with monkeypatch.context() as patches:
            communicate = processes.subprocess.Popen.communicate

            def until_it_hangs(self, timeout=None):
                while self.poll() is None and (timeout or 0) > 100:
                    if any(row["case"] == "hang" for row in run.rows()):
                        run.deadline = 0
                        return communicate(self, timeout=0.01)
                    time.sleep(0.05)
                return communicate(self, timeout=timeout)

            patches.setattr(processes.subprocess.Popen, "communicate", until_it_hangs)
            return child(command, variables)

    run._child = hurried
    run.cases("part")
    rows = {row["case"]: row for row in run.rows() if "part" in row}
    assert {case: row.get("error") for case, row in rows.items()} == {
        "crash": "ended with status 9",
        "crash, blocking": "ended with status 9",
        "raise": "ZeroDivisionError: division by zero",
        "pass": None,
        "hang": "stopped at its deadline",
    }
    assert rows["crash, blocking"]["log"].endswith("\nblocking\n")
