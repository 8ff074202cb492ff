"""Options that the tests and the benchmarks share."""

import os
import tempfile

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

# No test, nor a process that one starts, may read or write the user's tuned tables.
_cache = tempfile.TemporaryDirectory(prefix="ehat-cache-")
os.environ["EHAT_CACHE_DIR"] = _cache.name

pytest_plugins = ["bench.plugin"]
