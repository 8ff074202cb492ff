"""The tasks by name. Each is imported on use, so that listing them costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .task import Task

TASKS = {"mrpc": ("glue", "MRPC")}


def load_task(name: str) -> "Task":
    module, attribute = TASKS[name]
    return getattr(import_module(f".{module}", __name__), attribute)
