"""Sets up Accelerate as the launcher and the settings ask, and prepares a model for it."""

import os
import warnings
from functools import partial
from importlib.util import find_spec

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    parse_flag_from_env,
)
from torch.utils.checkpoint import checkpoint

from ..errors import InputError
from ..models.supernet import Supernet
from .config import TrainingConfig
from .steps.eager import AUTOCAST
from .steps.sharded import shard


def uses_gpu(cpu: bool) -> bool:
    return torch.cuda.is_available() and not cpu and not parse_flag_from_env("ACCELERATE_USE_CPU")


def has_bf16(cpu: bool) -> bool:
    if uses_gpu(cpu):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def make_accelerator(config: TrainingConfig) -> Accelerator:
    for tracker in config.report_to:
        if find_spec(tracker) is None:
            raise InputError(f"report_to names {tracker}, which needs: pip install {tracker}")
    with_deepspeed, on_gpu = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"), uses_gpu(config.cpu)
    if with_deepspeed and find_spec("deepspeed") is None:
        raise InputError("ZeRO needs: pip install deepspeed")
    # A shallow subnet leaves the last layers without gradients.
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    # Accelerate leaves DeepSpeed out when told to use the CPU, although it runs there.
    deepspeed_on_cpu = with_deepspeed and not on_gpu
    if deepspeed_on_cpu:
        handlers.append(InitProcessGroupKwargs(backend="gloo"))
    asked = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    if asked.isdecimal() and int(asked) not in (1, steps := config.gradient_accumulation_steps):
        message = f"the launcher's {asked} accumulation steps are not used; eHAT's own "
        warnings.warn(f"{message}gradient_accumulation_steps is {steps}", stacklevel=3)
    return Accelerator(
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # the loop weights
        mixed_precision=_precision(config, on_gpu),
        cpu=not (on_gpu or deepspeed_on_cpu),
        kwargs_handlers=handlers,
        log_with=list(config.report_to) or None,
        project_dir=config.output_dir,
    )


def _precision(config: TrainingConfig, on_gpu: bool) -> str:
    precision = config.mixed_precision
    if precision == "auto":
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision == "no" and on_gpu and config.fp16:  # the launcher also says "no" unasked
            precision = "fp16"
    if precision not in ("no", *AUTOCAST):
        raise InputError(f"the launcher's mixed precision is {precision}; choose no, bf16 or fp16")
    if precision == "fp16" and not on_gpu:
        raise InputError("mixed_precision fp16 needs a GPU; on a CPU, choose bf16 or no")
    return precision


def prepare_model(model: Supernet, config: TrainingConfig, accelerator: Accelerator) -> None:
    """Does all that must happen to the parameters before an optimizer holds them."""
    if config.gradient_checkpointing:
        model._set_gradient_checkpointing(
            enable=True, gradient_checkpointing_func=partial(checkpoint, use_reentrant=False)
        )
    model.to(accelerator.device)
    if uses_fsdp(accelerator):
        if os.environ.get("FSDP_VERSION") != "2":
            raise InputError("eHAT needs FSDP2: launch with --fsdp_version 2")
        shard(model, accelerator)


def uses_fsdp(accelerator: Accelerator) -> bool:
    """Whether the launcher asks for FSDP. On a CPU, Accelerate's state never says so."""
    is_asked = parse_flag_from_env("ACCELERATE_USE_FSDP") and torch.distributed.is_initialized()
    return is_asked and accelerator.distributed_type != DistributedType.DEEPSPEED
