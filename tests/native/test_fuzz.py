"""Short runs of `make fuzz` and `make fuzz-neon`."""

import shutil
import subprocess

import pytest

from ehat_kernels.backends.cpu import INSTRUCTION_SETS

from ..support.runs import ROOT


def passing_sets(target, seeds):
    done = subprocess.run(
        ["make", "-s", target, f"SEEDS={seeds}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.partition(":")[0] for line in done.stdout.splitlines() if line.endswith("pass")]


def test_every_instruction_set_under_the_sanitizers():
    assert passing_sets("fuzz", 200) == list(INSTRUCTION_SETS)


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_qemu():
    assert passing_sets("fuzz-neon", 100) == ["neon"]
