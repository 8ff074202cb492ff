"""Compiles the Triton kernels for real cards, and reads the machine code.

EHAT_OLD_TRITON names a folder with Triton 3.6. EHAT_COMPILE_ALL=1 compiles every variant for
every card, as `make gpu-compile-all` does.
"""

import os

import pytest

from ..support.backends import needs_triton

pytestmark = [pytest.mark.gpu_compile, needs_triton]

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
DTYPES = ["fp16", "bf16", "fp32"]
MATMULS = {"linear_forward_kernel", "linear_input_grad_kernel", "linear_parameter_grads_kernel"}
OTHERS = "attention dropout adamw embedding_forward embedding_backward layer_norm_forward"
OTHERS += " layer_norm_backward layer_norm_sum cross_entropy"
KERNELS = MATMULS | {f"{name}_kernel" for name in OTHERS.split()}

if os.environ.get("EHAT_COMPILE_ALL") == "1":
    JOBS = [(arch, dtype, "all") for arch in SHARED_KIB for dtype in DTYPES]
else:
    JOBS = [(90, dtype, "all") for dtype in DTYPES]
    JOBS += [(80, "fp32", "one"), (89, "fp16", "one"), (100, "bf16", "one")]


@pytest.mark.parametrize("release", ["installed", "3.6"])
@pytest.mark.parametrize(("arch", "dtype", "scope"), JOBS)
def test_the_kernels_compile_to_good_code(offline, arch, dtype, scope, release):
    folder = None
    if release == "3.6" and not (folder := os.environ.get("EHAT_OLD_TRITON")):
        pytest.skip("EHAT_OLD_TRITON is not set")
    result = offline("compile", arch, dtype, scope, triton_folder=folder)
    assert release == "installed" or result["triton"].startswith(release)
    assert {variant["name"] for variant in result["variants"]} == KERNELS
    assert result["short_cut_agrees"]

    for variant in result["variants"]:
        assert variant["shared"] <= SHARED_KIB[arch] * 1024, variant
        if dtype == "fp32" or "loops" not in variant:
            continue
        assert variant["loops"], f"no tensor-core instruction: {variant}"
        # 4 divides every width of the space `ehat`. The loop for multiples of 8 is in there too.
        if variant["name"] in MATMULS and variant["options"]["ALIGN"] == "4":
            assert any(loop["async_copy_bytes"] == [16] for loop in variant["loops"]), variant
            for loop in variant["loops"]:
                assert min(loop["async_copy_bytes"], default=0) >= 8, variant
                assert loop["plain_loads"] == loop["spills"] == 0, variant


def test_a_thousand_subnets_select_the_variants_of_the_first(offline):
    counts = offline("count", 1000)
    assert counts[0] == counts[-1] <= 40
