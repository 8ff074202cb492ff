"""Reads the machine code of attention for a fixed head size."""

import pytest

from ..support.backends import needs_triton
from .test_compile import folder, release  # noqa: F401

pytestmark = [pytest.mark.gpu_compile, needs_triton]

JOB = "tests.gpu.attention_jobs.compile_passes"


@pytest.fixture
def compiled(offline, folder):  # noqa: F811
    def run(*arguments):
        result = offline(JOB, *arguments, triton_folder=folder)
        assert result["driver"]["mismatches"] == []
        launches = result["launches"]
        passes = [(launch["name"], launch["options"]["PASS"]) for launch in launches]
        assert passes == [("fixed_attention_kernel", number) for number in "012"]
        return launches

    return run


# Causality and groups are run-time arguments, so four of these share their code with another.
@pytest.mark.parametrize("mask", ["", "masked"])
@pytest.mark.parametrize("features", ["", "causal", "causal grouped"])
def test_each_loop_is_lean_at_head_size_64(compiled, features, mask):
    for launch in compiled(90, 64, features, mask):
        tile = launch["options"]["ROWS"], launch["options"]["STEP"], launch["warps"]
        assert tile == ("64", "64", 4), "the limit below is for one warp group's 64 × 64 scores"
        interior, edge = launch["loops"]
        for loop in interior, edge:
            assert loop["instructions"] <= 450, launch
            assert loop["wgmma"] and 16 in loop["async_copy_bytes"], launch
            assert loop["spills"] == 0, launch
        assert interior["plain_loads"] == 0, launch
        assert edge["load_bytes"] in ([], [1]) and edge["plain_loads"] <= 2 * bool(mask), launch


@pytest.mark.parametrize(("arch", "size"), [(89, 64), (89, 128), (90, 128)])
def test_the_defaults_fit_the_smallest_cards(compiled, arch, size):
    for launch in compiled(arch, size, "causal grouped masked"):
        assert launch["shared"] <= 99 * 1024, launch
