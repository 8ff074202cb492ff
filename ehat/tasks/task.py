"""What the commands need to know of a task."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InputError
from ..models.loading import load_model, load_tokenizer
from ..models.model_files import SETTINGS_FILE
from ..models.supernet import Supernet
from .evaluation import Metrics
from .examples import Dataset, Example
from .options import DataOptions
from .tokenising import add_end_tokens, adds_end_tokens

Predict = Callable[[Sequence[Example]], Tensor]
"""The model's predictions for one batch of unlabelled examples."""


class DevSet(NamedTuple):
    data: Dataset
    metrics: Metrics | None
    constant: dict[str, float]  # the best scores of a model that ignores its input
    scored: int | None = None  # how many things, if they are not the examples


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any
    new_weights: list[str]


class Task:
    """`architecture` holds the flags that were given for a translation model's shape."""

    default_beams = 1
    renumbers_classes = False  # to the ids of a trained head
    generated_metrics: Sequence[str] = ()  # that `score_generated` gives

    def __init__(
        self, name: str, options: DataOptions, max_length: int, architecture: dict[str, Any]
    ) -> None:
        self.name, self.options, self.max_length = name, options, max_length
        self.architecture, self._typical_length = architecture, max_length
        self.files_found: list[Path] = []  # so far, for outputs to keep off

    @property
    def typical_length(self) -> int:
        """The length that FLOPs are counted at."""
        return min(self._typical_length, self.max_length)

    def fit_length(self, model: Any, tokenizer: Any, is_chosen: bool) -> None:
        """A length that nobody has chosen gives way to the model's limit."""
        self.max_length = min(self.max_length, model.max_length)
        tokenizer.model_max_length = model.max_length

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
        loaded = Loaded(model, load_tokenizer(tokenizer_name or name, model), new)
        self._ready_tokenizer(loaded, name, tokenizer_name, bool(new) or not pretrained)
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded:
        """The model as it is, which must be one for this task."""
        model, new = load_model(self.model_class, name)
        if new:
            raise InputError(f"{name} is not trained for {self.name}: it lacks {new[0]}")
        loaded = Loaded(model, load_tokenizer(tokenizer_name or name, model), [])
        self._ready_tokenizer(loaded, name, tokenizer_name, False)
        return loaded

    def load_teacher(self, name: str, tokenizer: Any) -> Supernet:
        """It will be given the student's tokens."""
        teacher, own, _ = self.load_trained(name, None)
        self._check_same_tokens(own, tokenizer, name)
        return teacher

    def _check_same_tokens(self, teachers: Any, students: Any, name: str) -> None:
        if teachers.get_vocab() != students.get_vocab():
            raise InputError(f"the teacher {name} has another vocabulary than the model")
        if (
            adds_end_tokens(teachers) != adds_end_tokens(students)
            and not self.model_class.token_labels
        ):
            raise InputError(
                f"only one of the model and the teacher {name} ends each text with a token; start "
                f"from the teacher, as --model_name_or_path"
            )

    def ready_to_serve(self, tokenizer: Any) -> None:
        """Makes it tokenise a user's input, where training tokenised otherwise."""

    def encode_texts(self, texts: Sequence[Sequence[str]], tokenizer: Any) -> list[list[int]]:
        """The ids that the commands give each text or pair of texts, for an export to match."""
        return [tokenizer(*own, truncation=True)["input_ids"] for own in texts]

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

    def _ready_tokenizer(
        self, loaded: Loaded, name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        """A GPT's new head gets an end token after each text. A trained one gets what it knows."""
        model, tokenizer, _ = loaded
        if model.token_types:
            return
        is_run = Path(name, SETTINGS_FILE).exists()
        knew_them = getattr(model.config, "ehat_reads_end_token", is_run)
        if has_new_head or (tokenizer_name and is_run and knew_them):
            add_end_tokens(tokenizer)
        model.config.ehat_reads_end_token = adds_end_tokens(tokenizer) or (
            knew_them and not has_new_head
        )
        if "token_type_ids" in (inputs := tokenizer.model_input_names):
            if not has_new_head and not is_run:
                raise InputError(f"{name} is a GPT with token_type_ids, which eHAT does not read")
            tokenizer.model_input_names = [key for key in inputs if key != "token_type_ids"]
            tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names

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
