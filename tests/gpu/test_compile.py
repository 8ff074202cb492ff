"""Compiles the Triton kernels for real cards, reads the machine code, and checks what Triton's
launcher hands to the driver.

EHAT_OLD_TRITON names a folder with Triton 3.6. EHAT_COMPILE_ALL=1 compiles every variant for
every card, as `make gpu-compile-all` does.
"""

import os

import pytest

from ..support.backends import needs_triton

pytestmark = [pytest.mark.gpu_compile, needs_triton]

ARCHS = [80, 89, 90, 100]
DTYPES = ["fp16", "bf16", "fp32"]
MATMULS = {"linear_forward_kernel", "linear_input_grad_kernel", "linear_parameter_grads_kernel"}
NOT_MATMULS = (
    "attention dropout adamw adamw_count embedding_forward embedding_backward layer_norm_forward"
)
NOT_MATMULS += " layer_norm_backward layer_norm_sum cross_entropy divergence rotary gate add zero"
KERNELS = MATMULS | {f"{name}_kernel" for name in NOT_MATMULS.split()}

if os.environ.get("EHAT_COMPILE_ALL") == "1":
    JOBS = [(arch, dtype, "all") for arch in ARCHS for dtype in DTYPES]
else:
    JOBS = [(90, dtype, "all") for dtype in DTYPES]
    JOBS += [(80, "fp32", "one"), (89, "fp16", "one"), (100, "bf16", "one")]


@pytest.fixture(params=["installed", "3.6"])
def release(request):
    if request.param == "3.6" and not os.environ.get("EHAT_OLD_TRITON"):
        pytest.skip("EHAT_OLD_TRITON is not set")
    return request.param


@pytest.fixture
def folder(release):
    return os.environ["EHAT_OLD_TRITON"] if release == "3.6" else None


@pytest.mark.parametrize(("arch", "dtype", "scope"), JOBS)
def test_the_kernels_compile_to_good_code(offline, arch, dtype, scope, release, folder):
    result = offline("compile", arch, dtype, scope, triton_folder=folder)
    in_16_bits = set() if dtype == "fp32" else {"cast_operands_kernel", "fixed_attention_kernel"}
    assert release == "installed" or result["triton"].startswith(release)
    assert {variant["name"] for variant in result["variants"]} == KERNELS | in_16_bits
    assert result["short_cut_agrees"]
    assert result["driver"]["mismatches"] == []
    assert result["driver"]["launches"] > result["driver"]["by_short_cut"] > 0

    for variant in result["variants"]:
        assert variant["shared"] <= result["shared_limit"], variant
        if dtype == "fp32" or "loops" not in variant:
            continue
        assert variant["loops"], f"no tensor-core instruction: {variant}"
        if variant["name"] == "attention_kernel" and variant["options"]["ALIGN"] == "8":
            assert all(16 in loop["load_bytes"] for loop in variant["loops"]), variant
        # 4 divides every width of the space `ehat`. The loop for multiples of 8 is in there too.
        if variant["name"] in MATMULS and variant["options"]["ALIGN"] == "4":
            assert any(loop["async_copy_bytes"] == [16] for loop in variant["loops"]), variant
            for loop in variant["loops"]:
                assert min(loop["async_copy_bytes"], default=0) >= 8, variant
                assert loop["plain_loads"] == loop["spills"] == loop["conversions"] == 0, variant


def test_gpt2s_step_fills_an_h100_with_its_fastest_instructions(offline, folder):
    result = offline("gpt2", triton_folder=folder)
    assert result["driver"]["mismatches"] == []
    matmuls = [variant for variant in result["variants"] if variant["name"] in MATMULS]
    assert {variant["name"] for variant in matmuls} == MATMULS
    for variant in matmuls:
        assert variant["programs"] >= 132, variant
        for loop in variant["loops"]:
            assert loop["wgmma"] and loop["conversions"] == loop["spills"] == 0, variant
    attention = [variant for variant in result["variants"] if "attention" in variant["name"]]
    passes = [(variant["name"], variant["options"]["PASS"]) for variant in attention]
    assert passes == [("fixed_attention_kernel", number) for number in "012"]
    for variant in attention:
        assert variant["loops"], variant
        for loop in variant["loops"]:
            assert loop["wgmma"] and 16 in loop["async_copy_bytes"], variant


def test_tritons_launcher_takes_a_tapes_plain_addresses(offline, folder):
    result = offline("tests.support.tape_jobs.replay_a_layer", triton_folder=folder)
    assert len(result["replayed"]) > 15 and result["replayed"] == result["rehearsed"]
    assert result["reaches_its_tensors"]


def test_faults_in_the_short_cut_are_seen_at_the_driver(offline):
    mismatches = offline("faults")
    assert mismatches.pop("none") == []
    expected = {
        "swapped": "start is 0x00000005, not 0x00000003",
        "address": "out is 0x",
        "grid": "grid is [1, 1, 1], not [2, 1, 1]",
        "variant": "BLOCK was compiled in as 16",
        "lost": "0 launches",
    }
    assert mismatches.keys() == expected.keys()
    for fault, text in expected.items():
        assert f"fill_kernel, short cut: {text}" in "\n".join(mismatches[fault]), fault


def test_only_aligned_head_sizes_add_variants_to_those_of_the_first_subnet(offline):
    variants = offline("count")
    assert variants["shapes"] > 50 and len(variants["first"]) < 40
    # The three passes: once for all multiples of 8, and for the sizes 64 and 128.
    assert sorted(variants["added"]) == ["attention_kernel"] * 3 + ["fixed_attention_kernel"] * 6
