"""The names of what many modules pass around. Importing them loads no heavy library."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    class Config(PreTrainedConfig):
        """transformers allows None for these, and replaces it as it builds a config."""

        num_labels: int
        id2label: dict[int, str]

    Tokenizer: TypeAlias = PreTrainedTokenizerBase
else:
    Config = Tokenizer = object

Batch: TypeAlias = dict[str, "Tensor"]
Example: TypeAlias = Mapping[str, Any]  # unpadded lists of ids, and labels
# What a JSON or YAML file holds, or will.
Record: TypeAlias = dict[str, Any]
RecordLike: TypeAlias = Mapping[str, Any]


class Entity(TypedDict):
    """A span of a text that a tagger has labelled."""

    type: str
    text: str
    start: int  # in characters
    end: int
    probability: float


class Prediction(TypedDict, total=False):
    """A row's input, and what its task makes of it."""

    text: str
    text_pair: str
    image: str
    label: str
    probability: float
    value: float
    labels: list[str]
    probabilities: dict[str, float]
    entities: list[Entity]
    embedding: list[float]
    fills: list[str]
    id: str
    question: str
    answer: str
