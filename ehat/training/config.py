"""A run's settings. Each field is also a flag of `ehat train`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import InputError


def setting(default: Any, help: str, least: float | None = None, choices: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The defaults are the recipe of the original scripts."""

    output_dir: str = setting("checkpoints", "where the run is written")
    overwrite: bool = setting(False, "replace a run that is already there")
    num_epochs: float = setting(5.0, "passes over the training data; may be a fraction", 0)
    max_steps: int = setting(0, "updates to make, instead of num_epochs; 0 is off", 0)
    learning_rate: float = setting(2e-5, "the peak, which then decays linearly", 0)
    warmup_steps: int = setting(100, "updates over which the learning rate rises", 0)
    weight_decay: float = setting(0.0, "AdamW's decay of matrices and tables", 0)
    adam_epsilon: float = setting(1e-6, "AdamW's eps", 0)
    max_grad_norm: float = setting(0.0, "clip the gradient to this norm; 0 is off", 0)
    max_seq_length: int = setting(128, "tokens per example, and the capacity of a GPU's graphs", 1)
    per_gpu_train_batch_size: int = setting(32, "sequences per rank and forward pass", 1)
    per_gpu_eval_batch_size: int = setting(64, "the same, for evaluation", 1)
    gradient_accumulation_steps: int = setting(1, "forward passes per update", 1)
    mixed_precision: str = setting(
        "auto", "auto is fp16 on a GPU, and no elsewhere", choices=("auto", "no", "bf16", "fp16")
    )
    cpu: bool = setting(False, "train on the CPU even where there is a GPU")
    cuda_graphs: bool = setting(True, "on a GPU, replay captured graphs")
    logging_steps: int = setting(10, "updates between lines of metrics.jsonl", 1)
    seed: int = setting(42, "for new weights, dropout, the data's order and the subnets", 0)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, least = getattr(self, spec.name), spec.metadata["least"]
            if least is not None and not least <= value < math.inf:
                raise InputError(f"{spec.name} must be finite and at least {least}, not {value}")
            choices = spec.metadata["choices"]
            if choices is not None and value not in choices:
                raise InputError(f"{spec.name} must be one of {', '.join(choices)}, not {value!r}")
        if self.adam_epsilon == 0:
            raise InputError("adam_epsilon must be above 0, or inactive weights would become NaN")
        if self.seed >= 2**32:
            raise InputError(f"seed must be below {2**32}, not {self.seed}")
        if self.num_epochs == self.max_steps == 0:
            raise InputError("num_epochs is 0, so there is nothing to do")
