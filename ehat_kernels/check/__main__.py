"""`python -m ehat_kernels.check BACKEND` checks one back end, and prints a line of JSON per event.

It is a process of its own because a faulty kernel can crash it, or poison its CUDA context.
"""

import json
import sys

import torch

from .. import backends
from ..dtypes import DTYPE_CODES
from .cases import checks


def emit(**event: object) -> None:
    print(json.dumps(event), flush=True)


def variants(name: str) -> list[str]:
    if name == "library":
        return [name, backends.WITHOUT_KERNELS]
    if name != "cpu":
        return [name]
    from ..backends.cpu import INSTRUCTION_SETS

    return [f"cpu:{instruction_set}" for instruction_set in INSTRUCTION_SETS]


def device_for(name: str) -> str:
    if name == "library":
        return "cuda" if torch.cuda.is_available() else "cpu"
    device = backends.load(name)[1]
    with backends.use_backend(name):
        backends.active_backend(device)  # raises for a card that the kernels cannot serve
    return device


def main(name: str) -> None:
    try:
        device = device_for(name)
    except backends.BackendError as error:
        return emit(backend=name, unavailable=str(error.__cause__ or error))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    if name == "triton" and device == "cpu":
        where += ", interpreted"
    for backend in variants(name):
        for dtype in DTYPE_CODES:
            for kernel, check in checks(backend, device, dtype):
                about = {"backend": backend, "device": where, "kernel": kernel}
                about["dtype"] = str(dtype).removeprefix("torch.")
                emit(**about, started=True)
                try:
                    check()
                except Exception as error:
                    emit(**about, error=f"{type(error).__name__}: {error}")
                else:
                    emit(**about, error=None)


if __name__ == "__main__":
    main(sys.argv[1])
