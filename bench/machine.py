"""The device at hand: its name, its clock and its ceiling."""

import platform
import time
from importlib.metadata import version

import cpuinfo
import torch

import ehat_kernels as ek
from ehat_kernels.backends.amx import AMX_ROWS, has_amx
from ehat_kernels.backends.cpu import CpuKernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def describe():
    software = f"torch {version('torch')}, Python {platform.python_version()}"
    if ON_GPU:
        return f"{torch.cuda.get_device_name()}, back end {ek.active_backend(DEVICE)}, {software}"
    info = cpuinfo.get_cpu_info()
    name = f"{info.get('brand_raw')} (family {info.get('family')}, model {info.get('model')})"
    amx = f", bf16 matmuls of {AMX_ROWS} rows or more on torch's AMX kernels" if has_amx() else ""
    threads = f"{torch.get_num_threads()} threads"
    return f"{name}, {CpuKernels().instruction_set}{amx}, {threads}, {software}"


def why_unfair(dtype):
    """Without hardware for a dtype, torch's matmul is so slow that a ratio would mean nothing."""
    if ON_GPU or dtype == torch.float32:
        return None
    if dtype == torch.bfloat16 and CpuKernels().instruction_set == "avx512_bf16":
        return None
    return f"this processor has no {dtype} matmul for the baseline to use"


def seconds(function, *args):
    if ON_GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    function(*args)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_flops(dtype):
    """On a CPU, multiply-adds on registers. On a GPU, a large cuBLAS product."""
    if not ON_GPU:
        return CpuKernels().peak_flops(dtype)
    x = torch.randn(4096, 4096, dtype=dtype, device=DEVICE)
    return 4 * 2 * 4096**3 / seconds(lambda: [x @ x for _ in range(4)])
