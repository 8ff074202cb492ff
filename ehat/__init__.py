"""Train, time and export transformer supernets. Names outside `__all__` are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, SubnetError
from .spaces import SearchSpace, Subnet, TranslationSpace, TranslationSubnet, load_subnet

if TYPE_CHECKING:
    from .models.heads.causal_lm import SupernetForCausalLM
    from .models.heads.classification import (
        SupernetForClassificationAndRegression,
        SupernetForSequenceClassification,
    )
    from .models.heads.masked_lm import SupernetForMaskedLM
    from .models.heads.question_answering import SupernetForQuestionAnswering
    from .models.heads.translation import SupernetForTranslation
    from .tasks.corpus import TextBlocks
    from .training.config import TrainingConfig
    from .training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "SearchSpace",
    "Subnet",
    "SubnetError",
    "SupernetForCausalLM",
    "SupernetForClassificationAndRegression",
    "SupernetForMaskedLM",
    "SupernetForQuestionAnswering",
    "SupernetForSequenceClassification",
    "SupernetForTranslation",
    "TextBlocks",
    "Trainer",
    "TrainingConfig",
    "TranslationSpace",
    "TranslationSubnet",
    "load_subnet",
]

# Loaded on first use: torch and transformers take seconds to import, which `ehat --help` avoids.
_HOMES = {
    "SupernetForCausalLM": ".models.heads.causal_lm",
    "SupernetForClassificationAndRegression": ".models.heads.classification",
    "SupernetForMaskedLM": ".models.heads.masked_lm",
    "SupernetForQuestionAnswering": ".models.heads.question_answering",
    "SupernetForSequenceClassification": ".models.heads.classification",
    "SupernetForTranslation": ".models.heads.translation",
    "TextBlocks": ".tasks.corpus",
    "Trainer": ".training.trainer",
    "TrainingConfig": ".training.config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ehat' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
