"""Train, time and export transformer supernets. Names outside `__all__` are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, SubnetError
from .spaces import SearchSpace, Subnet, load_subnet

if TYPE_CHECKING:
    from .models.classification import SupernetForSequenceClassification
    from .training.config import TrainingConfig
    from .training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "SearchSpace",
    "Subnet",
    "SubnetError",
    "SupernetForSequenceClassification",
    "Trainer",
    "TrainingConfig",
    "load_subnet",
]

# Loaded on first use: torch and transformers take seconds to import, which `ehat --help` avoids.
_HOMES = {
    "SupernetForSequenceClassification": ".models.classification",
    "Trainer": ".training.trainer",
    "TrainingConfig": ".training.config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ehat' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
