"""A run's settings. Each field is also a flag of `ehat train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..settings import Settings, setting
from .lr_schedules import SCHEDULES

LAST = "last"
# What `recipe.py` may choose for `ehat train`. The first are chosen only all together.
METHOD_KEYS = ("sampling", "random_subnets", "full_size_steps", "importance_examples", "distill")
RECIPE_KEYS = (
    *(*METHOD_KEYS, "distill_hidden_weight", "eval_smallest", "num_epochs", "learning_rate"),
    *("warmup_steps", "max_grad_norm", "per_gpu_train_batch_size", "max_seq_length", "fp16"),
)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Settings):
    """A run's settings. `Trainer` takes these defaults; `ehat train` puts its recipe first."""

    output_dir: str = setting("checkpoints", "where the run is written")
    overwrite: bool = setting(False, "replace a run that is already there")
    resume: str | None = setting(None, "continue from last/, or from another run's checkpoint")
    seed: int = setting(42, "for new weights, dropout, data order and subnets", 0, 2**32 - 1)

    num_epochs: float = setting(5.0, "passes over the training data; may be a fraction", 0)
    max_steps: int = setting(0, "updates to make, instead of num_epochs; 0 is off", 0)
    learning_rate: float = setting(2e-5, "the schedule's peak", 0)
    lr_scheduler_type: str = setting("linear", "what follows the warm-up", choices=tuple(SCHEDULES))
    warmup_steps: int = setting(100, "updates over which the learning rate rises", 0)
    warmup_ratio: float | None = setting(None, "a share of all updates, instead", 0, 1)
    warmup_init_lr: float = setting(0.0, "where the warm-up starts", 0)
    final_learning_rate: float = setting(0.0, "where the decay would end", 0)
    stop_min_lr: float = setting(
        0.0, "end the run once the decay has come down to this; 0 is off", 0
    )
    num_cycles: int = setting(2, "of the schedule cosine_with_restarts", 1)
    weight_decay: float = setting(0.0, "AdamW's decay of matrices and tables", 0)
    adam_beta1: float = setting(0.9, "AdamW's decay of the mean gradient", 0, 0.9999999)
    adam_beta2: float = setting(0.999, "AdamW's decay of the mean square", 0, 0.9999999)
    adam_epsilon: float = setting(1e-6, "AdamW's eps", 0)
    max_grad_norm: float = setting(0.0, "clip the gradient to this norm; 0 is off", 0)

    max_seq_length: int = setting(128, "tokens per example, and the capacity of a GPU's graphs", 1)
    per_gpu_train_batch_size: int = setting(32, "sequences per rank and forward pass", 1)
    per_gpu_eval_batch_size: int = setting(64, "the same, for evaluation", 1)
    max_tokens: int = setting(0, "fill training batches up to this many padded tokens instead", 0)
    gradient_accumulation_steps: int = setting(1, "batches per rank and update", 1)
    corpus_weights: Sequence[float] = setting((), "each corpus's share; by default its size", 0)
    corpus_order: str = setting(
        "mixed", "by_epoch gives the corpora an epoch each, in turn", choices=("mixed", "by_epoch")
    )
    mlm_probability: float = setting(0.15, "the share of tokens that a masked LM predicts", 0, 1)

    sampling: str = setting(
        "uniform", "sandwich adds the largest and smallest subnet", choices=("uniform", "sandwich")
    )
    random_subnets: int = setting(1, "sampled subnets in each update", 0, 1000)
    full_size_steps: int = setting(0, "first updates, which train only the largest subnet", 0)
    importance_examples: int = setting(0, "after those, sort by importance on this many", 0)
    distill: bool = setting(False, "learn from the largest subnet, or from the teacher")
    distill_weight: float = setting(0.5, "the share of the loss that is the teacher's output", 0, 1)
    distill_hidden_weight: float = setting(1.0, "the weight of the teacher's hidden states", 0)
    distill_temperature: float = setting(1.0, "softens both sides' logits", 0.01)

    eval_epochs: int = setting(1, "epochs between validations", 1)
    eval_steps: int = setting(0, "updates between validations, instead; 0 is off", 0)
    eval_smallest: bool = setting(False, "validate the smallest subnet too, and rank by the mean")
    eval_random_subtransformers: bool = setting(False, "also score and chart 25 fixed subnets")
    best_metrics: Sequence[str] = setting((), "the first picks best/, each other one best-NAME/")
    early_stopping_patience: int = setting(5, "validations without a new best; 0 is off", 0)
    save_steps: int = setting(0, "updates between saves, beside those after validations", 0)
    save_total_limit: int = setting(0, "how many of the newest saves to keep in checkpoints/", 0)
    logging_steps: int = setting(10, "updates between lines of metrics.jsonl", 1)
    report_to: Sequence[str] = setting((), "trackers to log to", choices=("tensorboard", "wandb"))

    gradient_checkpointing: bool = setting(
        False, "recompute each layer in backward, to save memory"
    )
    mixed_precision: str = setting(
        "auto",
        "auto is accelerate launch's, or else --fp16",
        choices=("auto", "no", "bf16", "fp16"),
    )
    fp16: bool = setting(True, "use fp16 on a GPU, unless mixed_precision says otherwise")
    cpu: bool = setting(False, "train on the CPU even where there is a GPU")
    cuda_graphs: bool = setting(True, "on a GPU, replay captured graphs where that is faster")

    def __post_init__(self) -> None:
        if isinstance(self.resume, bool):
            object.__setattr__(self, "resume", LAST if self.resume else None)
        super().__post_init__()
        if self.adam_epsilon == 0:
            raise InputError("adam_epsilon must be above 0, or inactive weights would become NaN")
        if self.num_epochs == self.max_steps == 0:
            raise InputError("num_epochs is 0, so there is nothing to do")
        if self.random_subnets == 0 and self.sampling != "sandwich":
            raise InputError("random_subnets is 0, which leaves nothing to train without sandwich")
        if self.corpus_weights and self.corpus_order != "mixed":
            raise InputError("corpus_weights have no effect where corpora take turns by epoch")
        if self.corpus_weights and not any(self.corpus_weights):
            raise InputError("corpus_weights are all 0")
