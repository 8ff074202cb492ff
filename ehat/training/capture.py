"""Decides whether a run's steps are captured as CUDA graphs."""

import warnings

from accelerate import Accelerator, DistributedType

from ..graphs import Recorder, recorder_on


def recorder_for(accelerator: Accelerator) -> Recorder | None:
    """A recorder if the steps can be captured. On a GPU where they cannot, says why."""
    if accelerator.device.type != "cuda":
        return None
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_GPU):
        reason = f"{accelerator.distributed_type.value} moves parameters between steps"
    elif recorder := recorder_on(accelerator.device):
        return recorder
    else:
        reason = "the torch back end reads sizes on the host"
    if accelerator.is_main_process:
        warnings.warn(f"running without CUDA graphs, because {reason}", stacklevel=2)
    return None
