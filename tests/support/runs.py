"""Tiny training runs, and what they leave behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import ehat

from .models import HEADS, examples_for, tiny_model, tiny_tokenizer

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
SPACE = ehat.SearchSpace([24], [2, 4], [20, 40], [1, 3], head_size=6)


def make_trainer(folder, model=None, examples=21, head="classes", **settings):
    keywords = "metrics", "teacher", "on_save", "learning_rate_scales"
    parts = {key: settings.pop(key, None) for key in keywords}
    parts |= {"space": settings.pop("space", SPACE)}
    parts |= {"tokenizer": tiny_tokenizer() if head == "mlm" else None}
    defaults = {"learning_rate": 3e-3, "warmup_steps": 2, "num_epochs": 2, "cpu": True}
    config = ehat.TrainingConfig(output_dir=folder, **defaults | settings)
    data = examples_for(head, examples), examples_for(head, 70, 1)
    return ehat.Trainer(tiny_model(HEADS[head]) if model is None else model, config, *data, **parts)


def train(*args, **settings):
    return make_trainer(*args, **settings).train()


def weights_in(run, name="last"):
    return load_file(Path(run, name, "model.safetensors"))


def logged(run, key):
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def launch_two_ranks(*arguments, **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *arguments], env=ENVIRONMENT | variables, check=True, timeout=900)
