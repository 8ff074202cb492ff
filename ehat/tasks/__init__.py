"""The tasks by name. Each is imported on use, so that listing them costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .options import DataOptions

if TYPE_CHECKING:
    from .task import Task

_GLUE = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")
TASKS = dict.fromkeys(_GLUE, "glue.Glue") | {
    "squad": "squad.Squad",
    "squad_v2": "squad.Squad",
    "assin": "assin.Assin",
    "assin2": "assin.Assin",
    "mlm": "masked_lm.MaskedLm",
    "text": "own_table.OwnTable",
}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "squad": {"max_seq_length": 384},
    "squad_v2": {"max_seq_length": 384},
}


def load_task(name: str, options: DataOptions, max_length: int) -> "Task":
    module, kind = TASKS[name].split(".")
    return getattr(import_module(f".{module}", __name__), kind)(name, options, max_length)
