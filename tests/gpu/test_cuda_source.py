import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ..support.backends import HAS_GPU, Backend, needs_triton
from . import cuda_cases

pybind11 = pytest.importorskip("pybind11")

NVCC = shutil.which("nvcc")
ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "csrc" / "cuda" / "module.cu"
INCLUDES = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]

pytestmark = [needs_triton, pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")]


@pytest.mark.gpu_compile
def test_nvcc_builds_vector_loads_without_warnings_or_spills(tmp_path):
    strict = ["-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror"]
    command = [NVCC, "-std=c++17", "-O3", "-arch=sm_90", *strict, *INCLUDES, "--keep", "-cubin"]
    subprocess.run([*command, SOURCE], cwd=tmp_path, check=True)
    kernels = (tmp_path / "module.ptx").read_text().split(".entry")[1:]
    assert len(kernels) == 15
    for kernel in kernels:
        assert "shfl.sync" in kernel
        assert any(f"ld.global{cached}.v4" in kernel for cached in ("", ".nc"))


def cuda_headers():
    """nvcc may be a wrapper or a link, so ask it."""
    dry_run = subprocess.run([NVCC, "--dryrun", "-c", SOURCE], capture_output=True, text=True)
    return dry_run.stderr.partition('INCLUDES="-I')[2].partition('"')[0]


@pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU itself")
@pytest.mark.parametrize(
    ("sanitizer", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")]
)
def test_the_same_source_on_the_host_under_a_sanitizer(tmp_path, sanitizer, runtime):
    library = tmp_path / "_cuda.so"
    command = ["g++", "-std=c++20", "-O1", "-g1", "-shared", "-fPIC", "-fno-strict-aliasing"]
    command += [f"-fsanitize={sanitizer}", "-I", Path(__file__).parent / "shim", *INCLUDES]
    subprocess.run(
        [*command, "-isystem", cuda_headers(), "-x", "c++", SOURCE, "-o", library], check=True
    )

    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1",
    }
    # TSan needs the address space laid out as it expects.
    command = ["setarch", "-R", sys.executable, "-m", "tests.gpu.cuda_cases", library]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-4000:]
    assert run.stdout.strip() == "CUDA: invalid device ordinal"


if HAS_GPU:

    @pytest.mark.gpu
    @pytest.mark.parametrize("check", [cuda_cases.check_linear, cuda_cases.check_attention])
    def test_on_the_gpu(check, dtype):
        check(Backend("cuda", "cuda"), dtype)
