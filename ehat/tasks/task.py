"""What the commands need to know of a task."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers.processors import TemplateProcessing
from torch import Tensor

from ..errors import InputError
from ..models.loading import load_model, load_tokenizer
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


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any
    new_weights: list[str]


class Task:
    """`architecture` holds the flags that were given for a translation model's shape."""

    default_beams = 1
    generated_metrics: Sequence[str] = ()  # that `score_generated` gives

    def __init__(
        self, name: str, options: DataOptions, max_length: int, architecture: dict[str, Any]
    ) -> None:
        self.name, self.options, self.max_length = name, options, max_length
        self.architecture = architecture

    @property
    def typical_length(self) -> int:
        """The length that FLOPs are counted at."""
        return self.max_length

    @property
    def model_class(self) -> type[Supernet]:
        raise NotImplementedError

    def model_options(self) -> dict[str, Any]:
        """What the task sets in a new model's config."""
        return {}

    def load_start(self, name: str | None, pretrained: bool, tokenizer_name: str | None) -> Loaded:
        """What a run begins with."""
        assert name is not None
        model, new = load_model(self.model_class, name, pretrained, **self.model_options())
        return Loaded(
            model, self._separating_texts(load_tokenizer(tokenizer_name or name, model)), new
        )

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded:
        model, new = load_model(self.model_class, name)
        if new:
            raise InputError(f"{name} is not trained for {self.name}: it lacks {new[0]}")
        return Loaded(
            model, self._separating_texts(load_tokenizer(tokenizer_name or name, model)), []
        )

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
        raise InputError(f"the task {self.name} has no labels to predict; use ehat generate")

    def encode_prompts(self, lines: Sequence[str], tokenizer: Any) -> list[list[int]]:
        """A line without ids gets an empty result."""
        raise InputError(f"the task {self.name} generates no text; use ehat predict")

    def decode_result(self, ids: Sequence[int], tokenizer: Any) -> str:
        raise NotImplementedError

    def score_generated(
        self, tokenizer: Any, generate: Callable[[list[list[int]]], list[str]]
    ) -> dict[str, Any]:
        """The scores that need decoding, and so are too slow for each validation."""
        return {}

    def _separating_texts(self, tokenizer: Any) -> Any:
        """GPT's tokenizers add nothing between or after texts. Each then gets an end token, whose
        row has seen all that precedes it."""
        if not tokenizer.num_special_tokens_to_add(pair=True) and (end := tokenizer.eos_token):
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
                single=["$A", end],
                pair=["$A", end, "$B", end],
                special_tokens=[(end, tokenizer.eos_token_id)],
            )
        return tokenizer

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
