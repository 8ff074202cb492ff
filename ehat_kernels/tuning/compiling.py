"""Compiles kernels on all cores, before they are needed one by one."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import torch
import triton

from ..backends.triton.launch import COMPILER_OPTIONS, INTERPRETED, Kernel


def compile_launches(calls: Iterable[Callable[[], object]]) -> None:
    """Makes each call, but only compiles what it would launch. An error is left to the real launch,
    where it has a candidate's name."""
    if INTERPRETED:
        return
    launches = []

    def note(
        kernel: Kernel, _: int, device: torch.device, *args: object, **options: object
    ) -> None:
        launches.append((kernel, args, COMPILER_OPTIONS | options))

    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
        mock.patch.object(Kernel, "__call__", note),
    ):
        for call in calls:
            call()
            while launches:  # here, since the mode does not reach autograd's thread
                kernel, args, options = launches.pop()
                with suppress(Exception):
                    kernel.jitted.run(*args, grid=(1,), warmup=True, **options)
