import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="session")
def offline(pytestconfig):
    """Runs a job of `tests.support.offline` in a process where Triton is not interpreted."""

    @cache
    def server(triton_folder):
        environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"TRITON_DISABLE_LINE_INFO": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"PYTHONPATH": triton_folder} if triton_folder else {}
        command = [sys.executable, "-m", "tests.support.offline"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=pytestconfig.rootpath, env=environment, **pipes)
        return servers.enter_context(process)

    def run(*arguments, triton_folder=None):
        print(*arguments, file=server(triton_folder).stdin, flush=True)
        result = json.loads(server(triton_folder).stdout.readline())
        assert result is not None, "the job failed; its error is in the captured output"
        return result

    with ExitStack() as servers:
        yield run
