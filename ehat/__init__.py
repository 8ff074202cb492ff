"""Train, time and export transformer supernets. Names outside `__all__` are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .api.options import Comparison, RunOptions
from .compression.settings import Target
from .errors import InputError, SubnetError
from .models.decoding.settings import GenerationSettings
from .searching.settings import Limits, SearchSettings, TimingOptions
from .spaces import (
    GroupedSpace,
    SearchSpace,
    Subnet,
    TranslationSpace,
    TranslationSubnet,
    load_subnet,
)
from .training.config import TrainingConfig

if TYPE_CHECKING:
    from .api.compressing import compress
    from .api.exporting import export
    from .api.profiling import profile
    from .api.scoring import evaluate, predict
    from .api.searching import search
    from .api.sorting import sort
    from .api.training import train
    from .models.heads.base import SupernetModel
    from .models.heads.causal_lm import SupernetForCausalLM
    from .models.heads.classification import (
        SupernetForClassificationAndRegression,
        SupernetForSequenceClassification,
    )
    from .models.heads.embedding import SupernetForEmbedding
    from .models.heads.masked_lm import SupernetForMaskedLM
    from .models.heads.question_answering import SupernetForQuestionAnswering
    from .models.heads.tagging import SupernetForTokenClassification
    from .models.heads.translation import SupernetForTranslation
    from .tasks.corpus import TextBlocks
    from .training.train_step import TrainStep
    from .training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "GenerationSettings",
    "GroupedSpace",
    "InputError",
    "Limits",
    "RunOptions",
    "SearchSettings",
    "SearchSpace",
    "Subnet",
    "SubnetError",
    "SupernetForCausalLM",
    "SupernetForClassificationAndRegression",
    "SupernetForEmbedding",
    "SupernetForMaskedLM",
    "SupernetForQuestionAnswering",
    "SupernetForSequenceClassification",
    "SupernetForTokenClassification",
    "SupernetForTranslation",
    "SupernetModel",
    "Target",
    "TextBlocks",
    "TimingOptions",
    "TrainStep",
    "Trainer",
    "TrainingConfig",
    "TranslationSpace",
    "TranslationSubnet",
    "compress",
    "evaluate",
    "export",
    "load_subnet",
    "predict",
    "profile",
    "search",
    "sort",
    "train",
]

# Loaded on first use: torch and transformers take seconds to import, which `ehat --help` avoids.
_HEADS: tuple[str, ...] = (
    "classification",
    "causal_lm",
    "masked_lm",
    "question_answering",
    "translation",
)
_HEADS += "tagging", "embedding", "base"
_JOBS = "scoring", "training", "exporting", "profiling", "searching", "sorting", "compressing"
_HOMES = [*(f"models.heads.{name}" for name in _HEADS), "tasks.corpus"]
_HOMES += ["training.train_step", "training.trainer"]
_HOMES += [f"api.{name}" for name in _JOBS]


def __getattr__(name: str) -> Any:
    for home in _HOMES * (name in __all__):
        if hasattr(module := import_module(f".{home}", __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module 'ehat' has no attribute {name!r}")
