import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def offline(pytestconfig):
    """Runs a job of `tests.support.offline` in a process where Triton is not interpreted."""

    def run(*arguments, triton_folder=None):
        environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
        if triton_folder:
            environment["PYTHONPATH"] = triton_folder
        command = [sys.executable, "-m", "tests.support.offline", *map(str, arguments)]
        return json.loads(
            subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment)
        )

    return run
