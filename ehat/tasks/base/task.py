"""What the commands need to know of a task."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

from ...data.examples import Dataset
from ...data.options import DataOptions
from ...data.splitting import RowLayout
from ...errors import InputError, notify
from ...evaluation.dev_set import DevSet
from ...limits import MAX_POSITIONS
from ...models.supernet import Supernet
from ...types import Batch, Example, Prediction, Record, RecordLike

Preprocessor = TypeVar("Preprocessor")  # what turns a task's text into ids
Predict = Callable[[Sequence[Example]], Tensor]
"""The model's predictions for one batch of unlabelled examples."""


class Loaded(NamedTuple, Generic[Preprocessor]):
    model: Supernet
    tokenizer: Preprocessor
    new_weights: list[str]


class Task(Generic[Preprocessor]):
    """A kind of data, with its head, its files and its metrics. `architecture` holds the flags that
    were given for a translation model's shape."""

    model_class: type[Supernet]
    defaults: ClassVar[RecordLike] = {}  # of the flags, before the general ones
    longest_typical_length: ClassVar[int] = MAX_POSITIONS
    # It reads files in the user's own layout, so it can hold rows out, and be compressed.
    reads_user_files: ClassVar[bool] = False
    finds_columns_in_each_file: ClassVar[bool] = False  # though a run has stored its own
    finds_label_columns: ClassVar[bool] = False  # that no other task would take for labels
    may_trim_vocabulary: ClassVar[bool] = False
    ranks_documents: ClassVar[bool] = False
    # What stands in for labels when a file without any validates a compressed model.
    unlabelled_target: ClassVar[Literal["file", "source_vectors", "source_labels", None]] = None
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
        return min(self.usual_length, self.max_length, self.longest_typical_length)

    def choose_length(
        self, model: Supernet, tokenizer: Preprocessor, is_chosen: bool, is_demanded: bool
    ) -> None:
        if is_demanded and self.max_length > (limit := model.max_length):
            raise InputError(f"max_seq_length is {self.max_length}, but the model takes {limit}")
        self.fit_length(model, tokenizer, is_chosen)

    def fit_length(self, model: Supernet, tokenizer: Preprocessor, is_chosen: bool) -> None:
        """Sets `max_length`. One that nobody has chosen gives way to the model's limit."""
        raise NotImplementedError

    def fit_length_to_distil(
        self, model: Supernet, tokenizer: Preprocessor, files: Iterable[Path]
    ) -> None:
        """Sets `max_length` for a compression on these files, where nobody has chosen a length."""

    def timed_length(self, model: Supernet, mean_length: int) -> int:
        """The length of the input that a compression times."""
        return mean_length

    def missing_columns(self, path: Path, needs_label: bool, classes: Collection[str]) -> Record:
        """Options for the columns that it would not find by itself. `classes` are the model's."""
        return {}

    def adopt_columns(self, path: Path, needs_label: bool, classes: Collection[str] = ()) -> Record:
        """Takes the `missing_columns` into its options, says so, and returns them."""
        if columns := self.missing_columns(path, needs_label, classes):
            notify(f"in {path.name}, " + "; ".join(f"{key} is {x!r}" for key, x in columns.items()))
            self.options = replace(self.options, **columns)
        return columns

    def as_file(self, path: Path, scratch: Path, split: str = "train") -> Path:
        """The user's data as a file that can be split, which for a folder is written anew."""
        if path.is_dir():
            raise InputError(f"{path} is a folder, but the task {self.name} reads a file")
        return path

    def row_layout(self, path: Path) -> RowLayout:
        """How one of the user's own files divides into rows."""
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
        """A model to distil from, which will be given the student's tokens."""
        raise NotImplementedError

    def learns_from_teacher(self) -> bool:
        """Whether the training data has nothing else to learn from."""
        return False

    def compares_with_source(self) -> bool:
        """Whether the validation data has nothing else to be scored by."""
        return False

    def ready_to_serve(self, model: Supernet, tokenizer: Preprocessor) -> None:
        """Undoes in an export's model and tokenizer what only training needed."""

    def export_tokenizer(
        self, tokenizer: Preprocessor, model: Supernet, folder: Path
    ) -> list[Batch]:
        """Saves the tokenizer with an export, and returns batches that the saved copy has made."""
        raise NotImplementedError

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
        """The validation sets, by name. The scores of all but the first get that as a suffix."""
        raise NotImplementedError

    def predict(
        self, path: Path, tokenizer: Preprocessor, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        """One record for each row of a file, in order."""
        raise InputError(f"the task {self.name} has no labels to predict; use ehat generate")

    def encode_prompts(self, lines: Sequence[str], tokenizer: Preprocessor) -> list[list[int]]:
        """Each line's ids. A line without any gets an empty result."""
        raise InputError(f"the task {self.name} generates no text; use ehat predict")

    def encode_chats(self, lines: Sequence[str], tokenizer: Preprocessor) -> list[list[int]]:
        """Each line's ids as a user's first message."""
        raise InputError(f"a chat needs a causal language model, not one for {self.name}")

    def is_for_chat(self, model: Supernet, tokenizer: Preprocessor) -> bool:
        return False

    def decode_result(self, ids: Sequence[int], tokenizer: Preprocessor) -> str:
        raise NotImplementedError

    def score_generated(
        self, tokenizer: Preprocessor, generate: Callable[[list[list[int]]], list[str]]
    ) -> Record:
        """The scores that are too slow for each validation, and their `bleu_signature`."""
        raise NotImplementedError

    def _corpora(self, split: str = "train", *patterns: str) -> dict[str, Path]:
        """Each of a split's files under its name, or if two share one, under its number too."""
        files = self._files(split, *patterns)
        if len(by_name := {file.name: file for file in files}) == len(files):
            return by_name
        return {f"{number}-{file.name}": file for number, file in enumerate(files, 1)}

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
