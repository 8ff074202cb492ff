"""What the trainer adds to a bare step, and how a run's time and memory grow with its data."""

import json
import os
import random
import statistics
import subprocess
import sys
import time

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import ehat
from ehat.data.collate import Collator
from ehat.data.examples import fetch

from .machine import DEVICE, DTYPES, ON_GPU
from .workload import EhatLoop, examples_of, stream

STEPS = 24


def test_trainer_overhead(benchmark, report, setting, dtype, rehearsal, tmp_path):
    """The real loop, with the bare step run on the same batch and subnet after each update. The
    trainer's share is all the time between two bare steps. Its baseline is eHAT's own bare step."""
    if ON_GPU:
        pytest.skip("a GPU's queue would mix the two sides")
    (config, space), steps = setting, 4 if rehearsal else STEPS
    examples = examples_of(stream(space, steps))
    precision = {dtype: name for name, dtype in DTYPES.items()}[dtype].replace("fp32", "no")
    AcceleratorState._reset_state(True)
    settings = ehat.TrainingConfig(
        output_dir=tmp_path, num_epochs=1, mixed_precision=precision, full_size_steps=1
    )
    model = ehat.SupernetForSequenceClassification(config)
    trainer = ehat.Trainer(model, settings, examples, examples[:1], space=space)
    bare, plan, update = EhatLoop(config, DEVICE, dtype), trainer._schedule, trainer._updates.make
    marks = []

    def bare_step_then_update(step):
        before = time.perf_counter()
        batch = Collator(model)(
            fetch(examples, [draw.example for draw in plan.batches(step)[0]]), []
        )
        start = time.perf_counter()
        bare.step(*plan.subnets(step), batch)
        marks.append((before, start, time.perf_counter()))
        return update(step)

    trainer._updates.make = bare_step_then_update
    benchmark.pedantic(trainer.train)
    before, start, end = torch.tensor(marks[1:], dtype=torch.float64).T  # the first one warms up
    times = {"baseline": (end - start)[:-1], "ehat": before[1:] - end[:-1]}
    report("ms", {name: 1e3 * statistics.mean(values.tolist()) for name, values in times.items()})


# A child's peak starts at its parent's, so a small process stands between.
MEASURING = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_alone(flags, cache):
    """The peak memory in MiB of `ehat train` in a process of its own, and its seconds."""
    start, variables = time.perf_counter(), os.environ | {"HF_ASSETS_CACHE": str(cache)}
    command = [sys.executable, "-m", "ehat", "train", "--cpu", *flags.split()]
    peak = subprocess.check_output([sys.executable, "-c", MEASURING, *command], env=variables)
    return int(peak) / 1024, time.perf_counter() - start


@pytest.mark.parametrize("task", ["text", "mlm"])
def test_ten_times_the_data(benchmark, report, rehearsal, tmp_path, task):
    """One epoch of a tiny model, so that the data's cost shows. The baseline has a tenth of it."""
    if ON_GPU:
        pytest.skip("measures the host")
    words, rng = [f"w{number}" for number in range(200)], random.Random(0)
    vocabulary = {
        word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.BertConfig(vocab_size=205, hidden_size=16, **sizes).save_pretrained(tmp_path)

    def measure(rows):
        for name, count in ("dev", 64), ("train", rows):
            texts = (" ".join(rng.choices(words, k=50)) for _ in range(count))
            with (tmp_path / f"{name}.jsonl").open("w") as file:
                for i, text in enumerate(texts):
                    print(
                        text if task == "mlm" else json.dumps({"text": text, "label": i % 2}),
                        file=file,
                    )
        flags = f"--task {task} --model_name_or_path {tmp_path} --use_pretrained_supertransformer 0"
        flags += f" --train_file {tmp_path}/train.jsonl --validation_file {tmp_path}/dev.jsonl"
        return run_alone(
            f"{flags} --text_columns text --num_epochs 1 --output_dir {tmp_path}/{rows}", tmp_path
        )

    rows = 20 if rehearsal else 20_000
    small, large = measure(rows), benchmark.pedantic(measure, (10 * rows,))
    for unit, baseline, ours in zip(("MiB", "s"), small, large, strict=True):
        report(unit, {"baseline": baseline, "ehat": ours}, {"MiB": "memory", "s": "time"}[unit])
