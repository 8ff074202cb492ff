import json
import os
import subprocess
import sys

import pytest


def test_host_cost(benchmark, report, pytestconfig):
    pytest.importorskip("triton")
    output = benchmark.pedantic(
        subprocess.check_output,
        ([sys.executable, "-m", "bench.host_cost"],),
        {
            "cwd": pytestconfig.rootpath,
            "env": os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        },
    )
    for case, values in json.loads(output).items():
        report("per GPU step", values, case)
