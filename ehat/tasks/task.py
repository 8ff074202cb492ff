"""What the command line needs to know of a task."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Metrics = Callable[[np.ndarray, np.ndarray], dict[str, float]]
"""Scores a whole data set from its logits and labels. The first key ranks checkpoints."""


class Task(Protocol):
    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the model's outputs."""

    @property
    def metrics(self) -> Metrics: ...

    def read(self, data_dir: Path | None) -> Any:
        """A `DatasetDict` with `train` and `validation`, from a folder or else from the hub."""

    def encode(self, data: Any, tokenizer: Any, max_length: int) -> Any:
        """Turns what `read` gave into unpadded model inputs with `labels`."""
