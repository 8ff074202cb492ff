"""Kills a run before one file operation after another, and resumes it each time.

Run as a program, with a folder and the stride between kills. Forking spares each run the imports.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import ehat

from .runs import train

SETTINGS = {"per_gpu_train_batch_size": 8, "max_steps": 5, "save_steps": 2, "save_total_limit": 1}
SETTINGS |= {"sampling": "sandwich", "distill": True, "full_size_steps": 2, "logging_steps": 3}
SETTINGS |= {"importance_examples": 8, "resume": True}
CHANGES = {"open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}
COMPARED = ("last/model.safetensors", "last/optimizer.safetensors", "best/model.safetensors")


def is_killed(folder, moment):
    if (child := os.fork()) == 0:
        operations = count()

        def hook(event, args):
            if event in CHANGES and str(folder) in str(args) and next(operations) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        train(folder, **SETTINGS)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def outcome(folder):
    return [(folder / name).read_bytes() for name in (*COMPARED, "metrics.jsonl")]


def main(root, stride):
    train(root / "whole", **SETTINGS)
    resumed_from = set()
    for moment in count(0, stride):
        folder = root / str(moment)
        if not is_killed(folder, moment):
            break
        for name in "last", "best":
            if (folder / name).exists():
                ehat.SupernetForSequenceClassification.from_pretrained(folder / name)
        resumed_from.add(train(folder, **SETTINGS)["resumed_from_step"])
        assert outcome(folder) == outcome(root / "whole"), f"killed at operation {moment}"
    assert resumed_from == {0, 2, 3, 4, 5}, resumed_from
    print(f"{moment // stride} kills")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
