"""The machine code and the launches of the matmuls with tensor descriptors or a split."""

import pytest

from ..support.backends import needs_triton
from .test_compile import folder, release  # noqa: F401

pytestmark = [pytest.mark.gpu_compile, needs_triton]

JOBS = "tests.support.matmul_jobs"


def test_the_descriptor_loop_is_the_same_at_540_as_at_768(offline, folder):  # noqa: F811
    result = offline(f"{JOBS}.compile_descriptors", triton_folder=folder)
    assert result["540"] == result["768"]
    for variant in result["540"][:3] + result["three transposed"][:3]:
        assert variant["options"]["DESCRIPTORS"] == "True" and variant["loops"], variant
        for loop in variant["loops"]:
            assert loop["wgmma"] and loop["instructions"] <= 100, variant
            assert loop["plain_loads"] == loop["spills"] == loop["conversions"] == 0, variant
            assert loop["async_copy_bytes"] == [], variant
    assert result["driver"] == {"launches": 12, "by_short_cut": 4, "mismatches": []}
    assert result["keeps_allocator"]


def test_a_split_fills_an_h100_with_large_tiles(offline, folder):  # noqa: F811
    result = offline(f"{JOBS}.compile_split", triton_folder=folder)
    product, total = result["variants"]
    assert result["driver"]["mismatches"] == []
    assert total["name"] == "linear_sum_parts_kernel"
    assert product["options"]["ROWS"] == product["options"]["COLS"] == "128"
    assert product["grid"][0] >= 132 and product["loops"]
    for loop in product["loops"]:
        assert loop["wgmma"] and min(loop["async_copy_bytes"]) >= 8, product
        assert loop["plain_loads"] == loop["spills"] == 0, product


def test_the_tuner_compiles_in_a_pool_all_that_it_will_launch(offline, folder):  # noqa: F811
    result = offline(f"{JOBS}.compile_ahead", triton_folder=folder)
    assert len(result["ahead"]) == 4 and "MainThread" not in result["ahead"]
    assert result["launches_ahead"] == 0 and result["later"] == []
    assert result["driver"] == {"launches": 4, "by_short_cut": 0, "mismatches": []}
