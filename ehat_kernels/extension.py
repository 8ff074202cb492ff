"""Loads the C++ extension on first use, since a checkout may not have built it."""

from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def cpu_extension() -> ModuleType:
    try:
        return import_module("ehat_kernels._cpu")
    except ModuleNotFoundError:
        raise ImportError(
            "this is a checkout whose kernels are not built; run pip install -e . in it, or start "
            "Python in another folder"
        ) from None
