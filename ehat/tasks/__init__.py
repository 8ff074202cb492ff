"""The tasks by name. Each is imported on use, so that listing them costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..data.options import OWN_LENGTH, DataOptions
from ..types import Record

if TYPE_CHECKING:
    from .base.task import Task

_GLUE = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")
TASKS = dict.fromkeys(_GLUE, "glue.Glue") | {
    "squad": "squad.Squad",
    "squad_v2": "squad.Squad",
    "assin": "assin.Assin",
    "assin2": "assin.Assin",
    "mlm": "language_models.MaskedLm",
    "clm": "language_models.CausalLm",
    "translation": "translation.Translation",
    "text": "text_classification.TextClassification",
    "multilabel": "multi_label.MultiLabel",
    "tag": "tagging.Tagging",
    "embed": "embedding.Embedding",
    "rerank": "reranking.Reranking",
}
# These keep their model's limit, which is far more than a usual text is long.
OWN_LENGTH_TASKS, USUAL_LENGTH = ("tag", "embed", "rerank"), 128
TASK_DEFAULTS: dict[str, Record] = {
    "squad": {"max_seq_length": 384},
    "squad_v2": {"max_seq_length": 384},
    **{name: {"max_seq_length": OWN_LENGTH} for name in OWN_LENGTH_TASKS},
    "clm": {"model_name_or_path": "openai-community/gpt2"},
    "translation": {  # HAT's recipe for IWSLT
        "model_name_or_path": None,
        "max_seq_length": 1024,
        "max_tokens": 4096,
        "learning_rate": 5e-4,
        "lr_scheduler_type": "inverse_sqrt",
        "warmup_steps": 4000,
        "adam_beta2": 0.98,
        "adam_epsilon": 1e-8,
        "max_grad_norm": 25.0,
        "early_stopping_patience": 0,
        "eval_smallest": True,
    },
}


def load_task(
    name: str, options: DataOptions, max_length: int, architecture: Record | None = None
) -> "Task":
    module, kind = TASKS[name].split(".")
    return getattr(import_module(f".{module}", __name__), kind)(
        name, options, max_length, architecture or {}
    )
