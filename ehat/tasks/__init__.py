"""The tasks by name. Each is imported on use, so that listing them costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..data.options import DataOptions
from ..types import Record

if TYPE_CHECKING:
    from .base.task import Task

_GLUE = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")
TASKS = {
    "text": "text_classification.TextClassification",
    "multilabel": "multi_label.MultiLabel",
    "embed": "embedding.Embedding",
    "rerank": "reranking.Reranking",
    "tag": "tagging.Tagging",
    "image": "images.ImageClassification",
    "image_embed": "images.ImageEmbedding",
    "clm": "language_models.CausalLm",
    "mlm": "language_models.MaskedLm",
    **dict.fromkeys(("squad", "squad_v2"), "squad.Squad"),
    **dict.fromkeys(_GLUE, "glue.Glue"),
    **dict.fromkeys(("assin", "assin2"), "assin.Assin"),
    "seq2seq": "seq2seq.Seq2Seq",
    "translation": "translation.Translation",
}


def task_class(name: str) -> "type[Task]":
    module, kind = TASKS[name].split(".")
    return getattr(import_module(f".{module}", __name__), kind)


def load_task(
    name: str, options: DataOptions, max_length: int = 1, architecture: Record | None = None
) -> "Task":
    return task_class(name)(name, options, max_length, architecture or {})
