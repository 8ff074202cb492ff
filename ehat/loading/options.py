"""The options that several of the API's functions take. Each field is also a flag."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.options import DataOptions
from ..errors import InputError
from ..settings import Settings, setting
from ..spaces import Space
from ..spaces.search_space import NAMES
from ..tasks import TASKS

_PRECISIONS = ("auto", "no", "bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    """The task, its data and the device. What is left out is the run's own, or else the task's."""

    task: str | None = setting(None, "the model's task", choices=tuple(TASKS))
    space: str | Space | None = setting(None, f"a search space file, or one of {', '.join(NAMES)}")
    tokenizer_name: str | None = setting(None, "a tokenizer, instead of the model's")
    max_seq_length: int = setting(128, "tokens per example", 1)
    mlm_probability: float = setting(0.15, "the share of tokens that a masked LM predicts", 0, 1)
    per_gpu_eval_batch_size: int = setting(64, "sequences per forward pass", 1)
    mixed_precision: str | None = setting(None, "auto is the run's", choices=_PRECISIONS)
    cpu: bool = setting(False, "use the CPU even where there is a GPU")


@dataclass(frozen=True, kw_only=True)
class Comparison(Settings):
    """Subnets to train on their own afterwards, to see how well inherited weights rank them."""

    finetune_subnets: int = setting(0, "fine-tune this many sampled subnets of the best model", 0)
    subnet_files: Sequence[str] = setting((), "fine-tune these subnets")
    train_subtransformers_from_scratch: bool = setting(False, "train those, or 10, alone")
    finetune_epochs: float | None = setting(None, "for each; by default 10, or max_steps", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune_epochs == 0:
            raise InputError("finetune_epochs must be above 0")
