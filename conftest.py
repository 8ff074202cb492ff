"""Options that the tests and the benchmarks share."""

import os
import tempfile

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

pytest_plugins = ["bench.plugin"]


def pytest_configure(config):
    """Benchmarks use the user's tuned tables. No test, nor a process that one starts, may."""
    if not config.getoption("--benchmark"):
        cache = tempfile.TemporaryDirectory(prefix="ehat-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["EHAT_CACHE_DIR"] = cache.name
