"""Options that the tests and the benchmarks share."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

pytest_plugins = ["bench.plugin"]
