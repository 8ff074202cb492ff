"""What the commands need to know of a task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ...data.examples import Dataset
from ...data.options import DataOptions
from ...errors import InputError
from ...evaluation.evaluator import Metrics
from ...models.supernet import Supernet
from ...types import Example, Prediction, Record

Preprocessor = TypeVar("Preprocessor")  # what turns a task's text into ids
Predict = Callable[[Sequence[Example]], Tensor]
"""The model's predictions for one batch of unlabelled examples."""


class DevSet(NamedTuple):
    data: Dataset
    metrics: Metrics | None
    constant: dict[str, float]  # the best scores of a model that ignores its input
    scored: int | None = None  # how many things, if they are not the examples


class Loaded(NamedTuple, Generic[Preprocessor]):
    model: Supernet
    tokenizer: Preprocessor
    new_weights: list[str]


class Task(Generic[Preprocessor]):
    """`architecture` holds the flags that were given for a translation model's shape."""

    default_beams = 1
    renumbers_classes = False  # to the ids of a trained head
    generated_metrics: Sequence[str] = ()  # that `score_generated` gives

    def __init__(
        self, name: str, options: DataOptions, max_length: int, architecture: Record
    ) -> None:
        self.name, self.options, self.max_length = name, options, max_length
        self.architecture, self.usual_length = architecture, max_length
        self.files_found: list[Path] = []  # so far, for outputs to keep off

    @property
    def typical_length(self) -> int:
        """The length that FLOPs are counted at."""
        return min(self.usual_length, self.max_length)

    def choose_length(
        self, model: Supernet, tokenizer: Preprocessor, is_chosen: bool, is_demanded: bool
    ) -> None:
        if is_demanded and self.max_length > (limit := model.max_length):
            raise InputError(f"max_seq_length is {self.max_length}, but the model takes {limit}")
        self.fit_length(model, tokenizer, is_chosen)

    def fit_length(self, model: Supernet, tokenizer: Preprocessor, is_chosen: bool) -> None:
        """A length that nobody has chosen gives way to the model's limit."""
        raise NotImplementedError

    @property
    def model_class(self) -> type[Supernet]:
        raise NotImplementedError

    def model_options(self) -> Record:
        """What the task sets in a new model's config."""
        return {}

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Preprocessor]:
        """What a run begins with."""
        raise NotImplementedError

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Preprocessor]:
        """The model as it is, which must be one for this task."""
        raise NotImplementedError

    def load_teacher(self, name: str, tokenizer: Preprocessor) -> Supernet:
        """It will be given the student's tokens."""
        raise NotImplementedError

    def learns_from_teacher(self) -> bool:
        """Whether the training data has nothing else to learn from."""
        return False

    def compares_with_source(self) -> bool:
        """Whether the validation data has nothing else to be scored by."""
        return False

    def ready_to_serve(self, model: Supernet, tokenizer: Preprocessor) -> None:
        """Undoes in an export's model and tokenizer what only training needed."""

    def encode_texts(
        self, texts: Sequence[Sequence[str]], tokenizer: Preprocessor
    ) -> list[list[int]]:
        """The ids that the commands give each text or pair of texts, for an export to match."""
        raise NotImplementedError

    def train_data(self, tokenizer: Preprocessor) -> dict[str, Dataset]:
        """The corpora, by name."""
        raise NotImplementedError

    def inputs(self, path: Path, tokenizer: Preprocessor) -> Dataset:
        """A file's examples for a teacher to label. It needs no labels, and any are ignored."""
        raise InputError(f"the task {self.name} cannot learn from a teacher alone")

    def dev_sets(self, tokenizer: Preprocessor) -> dict[str, DevSet]:
        """The scores of all but the first get their set's name as a suffix."""
        raise NotImplementedError

    def predict(
        self, path: Path, tokenizer: Preprocessor, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        """One record for each row of a file, in order."""
        raise InputError(f"the task {self.name} has no labels to predict; use ehat generate")

    def encode_prompts(self, lines: Sequence[str], tokenizer: Preprocessor) -> list[list[int]]:
        """A line without ids gets an empty result."""
        raise InputError(f"the task {self.name} generates no text; use ehat predict")

    def decode_result(self, ids: Sequence[int], tokenizer: Preprocessor) -> str:
        raise NotImplementedError

    def score_generated(
        self, tokenizer: Preprocessor, generate: Callable[[list[list[int]]], list[str]]
    ) -> Record:
        """The scores that are too slow for each validation, and their `bleu_signature`."""
        raise NotImplementedError

    def _files(self, split: str, *patterns: str) -> list[Path]:
        self.files_found += (files := self._matching_files(split, patterns))
        return files

    def _matching_files(self, split: str, patterns: Sequence[str]) -> list[Path]:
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


def hub_split(path: str, subset: str | None, split: str) -> Iterable[Record]:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # the hub's client has no common class for being unreachable
        raise InputError(
            f"cannot load {path} from the hub ({error}). To use local files, give their folder "
            f"as --data_dir"
        ) from error
