"""What the commands need to know of a task."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InputError
from ..models.supernet import Supernet
from .evaluation import Metrics
from .examples import Dataset, Example
from .options import DataOptions

Predict = Callable[[Sequence[Example]], Tensor]
"""The model's predictions for one batch of unlabelled examples."""


class DevSet(NamedTuple):
    data: Dataset
    metrics: Metrics | None
    constant: dict[str, float]  # the best scores of a model that ignores its input


class Task:
    def __init__(self, name: str, options: DataOptions, max_length: int) -> None:
        self.name, self.options, self.max_length = name, options, max_length

    @property
    def model_class(self) -> type[Supernet]:
        raise NotImplementedError

    def model_options(self) -> dict[str, Any]:
        """What the task sets in a new model's config."""
        return {}

    def adopt(self, config: Any) -> None:
        """Takes from a trained model what would otherwise come from the training data."""

    def train_data(self, tokenizer: Any) -> dict[str, Dataset]:
        """The corpora, by name."""
        raise NotImplementedError

    def dev_sets(self, tokenizer: Any) -> dict[str, DevSet]:
        """The scores of all but the first get their set's name as a suffix."""
        raise NotImplementedError

    def predict(
        self, path: Path, tokenizer: Any, predict: Predict, batch_size: int
    ) -> Iterator[dict[str, Any]]:
        """One record for each row of a file, in order."""
        raise NotImplementedError

    def _files(self, split: str, *patterns: str) -> list[Path]:
        """A split's local files: those that were named, or else all that match the first pattern
        that occurs in `data_dir`. Without any local data it is empty, which stands for the hub."""
        options = self.options
        named = options.train_file if split == "train" else [options.validation_file]
        if files := [Path(name) for name in named if name]:
            if len({file.resolve() for file in files}) < len(files):
                raise InputError("--train_file names the same file twice")
            return files
        flag = "--train_file" if split == "train" else "--validation_file"
        if options.data_dir is not None and patterns:
            for pattern in patterns:
                if files := sorted(Path(options.data_dir).glob(pattern)):
                    return files
            raise InputError(
                f"cannot read {Path(options.data_dir, patterns[0])}: there is no such file. "
                f"Correct --data_dir, or give {flag}"
            )
        if options.train_file or options.validation_file or not patterns:
            raise InputError(f"the task {self.name} needs {flag}")
        return []


def corpus_names(files: Sequence[Path]) -> dict[str, Path]:
    """Each file under its name, or if two share one, under its number too."""
    names = {file.name: file for file in files}
    return (
        names if len(names) == len(files) else {f"{n}-{f.name}": f for n, f in enumerate(files, 1)}
    )


def hub_split(path: str, subset: str | None, split: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # the hub's client has no common class for being unreachable
        raise InputError(
            f"cannot load {path} from the hub ({error}). To use local files, give their folder "
            f"as --data_dir"
        ) from error
