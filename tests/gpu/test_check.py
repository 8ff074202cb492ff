import re
import sys

import pytest

from ehat.cli import check, main
from ehat_kernels.backends.cpu import INSTRUCTION_SETS

from ..support.backends import HAS_GPU, needs_triton


def before_the_checks(monkeypatch, code):
    """The real child process first runs `code`."""
    program = (
        "import os, sys; from ehat_kernels.backends.cpu import CpuKernels as K; "
        f"from ehat_kernels.check.__main__ import main; {code}; main(sys.argv[1])"
    )
    monkeypatch.setattr(check, "CHILD", [sys.executable, "-c", program])


@needs_triton
@pytest.mark.skipif(HAS_GPU, reason="make gpu-report runs the command itself")
def test_everything_that_can_run_is_right(monkeypatch, capsys):
    faster = "from tests.support.interpreter import *; speed_up_the_interpreter()"
    before_the_checks(monkeypatch, faster)
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    for name in *(f"cpu:{isa}" for isa in INSTRUCTION_SETS), "triton":
        assert re.search(rf"^{name}: all \d+ checks pass", output, re.MULTILINE)
    assert "interpreted" in output
    assert "cuda: cannot run here" in output
    assert re.search(r"torch \d.*triton \d", output)


def test_a_wrong_kernel_is_named(monkeypatch, capsys):
    before_the_checks(monkeypatch, "K.dropout = lambda self, spec, x, out: out.copy_(x)")
    assert main(["check", "--backend", "cpu"]) == 1
    assert "  dropout, float32: AssertionError: output 0 is off by" in capsys.readouterr().out


def test_a_crash_is_named(monkeypatch, capsys):
    before_the_checks(monkeypatch, "K.embedding_forward = lambda *_: os.abort()")
    assert main(["check", "--backend", "cpu"]) == 1
    assert "  embedding, float32: the process ended with status -6" in capsys.readouterr().out


def test_a_back_end_asked_for_by_name_must_run(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["check", "--backend", "cuda"]) == 1
    assert "cuda: cannot run here" in capsys.readouterr().out
