"""Launch plans: a layer's steps, recorded once and then run without the ops' Python between them.

A plan holds no tensor and no size, so it serves any subnet, and a weight may be replaced at any
time. Only `ehat` uses this package.
"""

from collections.abc import Sequence

from torch import Tensor

from ..ops.base.weight_buffers import WeightBuffers, lending
from . import direct, native
from .native import Chain, kernels_for
from .recording import Description, Launch, bind
from .steps import AttentionOptions, Keys, Norm, Steps, in_use

__all__ = [
    "AttentionOptions",
    "Chain",
    "Description",
    "Keys",
    "Launch",
    "Norm",
    "Steps",
    "WeightBuffers",
    "bind",
    "in_use",
    "kernels_for",
    "lending",
    "run",
    "run_in_python",
]


def run(description: Description, x: Tensor, operands: Sequence[object]) -> Tensor:
    """`description(Steps(), x, operands)`, in C++ if that serves it, or else straight on the
    kernels. The reference back end runs the steps one by one."""
    launch = bind(description, operands)
    out = native.run(launch, x)
    return _in_python(description, x, operands, launch) if out is None else out


def run_in_python(description: Description, x: Tensor, operands: Sequence[object]) -> Tensor:
    """As `run`, for an input whose rows are not those of the work, such as a table."""
    return _in_python(description, x, operands, bind(description, operands))


def _in_python(
    description: Description, x: Tensor, operands: Sequence[object], launch: Launch
) -> Tensor:
    out = direct.run(launch, x)
    return description(Steps(), x, operands) if out is None else out
