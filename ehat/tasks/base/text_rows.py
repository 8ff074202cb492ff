"""What the tasks share whose rows are one or two texts, cut to a length."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, cast

import torch

from ...data.columns import column_of, find_columns
from ...data.data_file import data_file
from ...data.examples import Dataset, Examples
from ...data.options import MODEL_LENGTH
from ...data.readers.table import Column, has_columns, read_table
from ...data.readers.text_files import holds_lines, numbered_lines
from ...data.splitting import RowLayout
from ...data.tokenising import bounded_for
from ...errors import InputError
from ...iteration import batched
from ...models.heads.classification import SupernetForSequenceClassification
from ...models.sbert import cross_encoders
from ...models.sbert.library_inputs import prepared
from ...models.supernet import Supernet
from ...types import Config, Example, Prediction, Record, Tokenizer
from .pretrained import PretrainedTask, drop_cross_encoder_files
from .task import Loaded, Predict

Texts = Sequence[str]


class TextRowsTask(PretrainedTask):
    model_class: type[Supernet] = SupernetForSequenceClassification
    may_trim_vocabulary = True
    usual_texts: ClassVar[Sequence[Column]] = [["text"]]
    needs_label_column: ClassVar[bool] = False
    _prepare_pairs: Callable[..., list[Example]] | None = None  # as `CrossEncoder` does
    _config: Config  # the model's, once its length is fitted

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        """Sets `max_length`, by default to as much as the model reads in transformers."""
        self._config, wanted = model.config, self.max_length
        if not is_chosen or wanted == MODEL_LENGTH:
            wanted = cross_encoders.length_limit(model.source_files) or tokenizer.model_max_length
        self.max_length = tokenizer.model_max_length = min(wanted, model.max_length)
        model.source_files = cross_encoders.with_length_limit(model.source_files, self.max_length)
        prompt_name = self.options.prompt_name if self.ranks_documents else None
        if inputs := cross_encoders.pair_inputs(model.source_files, prompt_name):
            self._prepare_pairs = partial(
                prepared,
                model_type=model.config.model_type,
                settings=inputs.settings | {"max_seq_length": self.max_length},
                prompt=inputs.prompt,
            )

    @property
    def class_columns(self) -> Sequence[str]:
        """The names that the column of its classes may have, the likeliest first."""
        return ()

    def missing_columns(self, path: Path, needs_label: bool, classes: Collection[str]) -> Record:
        if not (self.reads_user_files and data_file(path).is_table and path.is_file()):
            return {}
        named = self.options.text_columns
        lacks_texts = not named and (
            not has_columns(path, self.usual_texts) or has_columns(path, [["text"], ["text_pair"]])
        )
        seeks_label = needs_label and self.needs_label_column
        is_unnamed = self.options.label_column == "label"
        lacks_label = seeks_label and is_unnamed and not has_columns(path, [["label"]])
        if not lacks_texts and not lacks_label:
            return {}
        columns = find_columns(path, named, are_pairs=self.ranks_documents)
        options: Record = {"text_columns": tuple(columns.texts)} if lacks_texts else {}
        return options | ({"label_column": columns.only_label(path)} if lacks_label else {})

    def row_layout(self, path: Path) -> RowLayout:
        column = column_of(path, self.options.text_columns[:1] or self.usual_texts[0])
        return RowLayout(column, self.class_columns)

    def encode_texts(self, texts: Sequence[Texts], tokenizer: Tokenizer) -> list[list[int]]:
        return [self._tokens([row], tokenizer, is_plain=True)[0]["input_ids"] for row in texts]

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        return {name: self._examples(file, tokenizer) for name, file in self._corpora().items()}

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        chunks = batched(filter(any, self._unlabelled(path, self._text_columns())), 1000)
        return Examples(example for rows in chunks for example in self._tokens(rows, tokenizer))

    def read_texts(self, path: Path) -> Iterable[Texts]:
        """The rows to predict for."""
        return self._unlabelled(path, self._text_columns())

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        for rows in batched(self.read_texts(path), batch_size):
            for texts, logits in zip(rows, predict(self._tokens(rows, tokenizer)), strict=True):
                yield with_texts(texts) | self._prediction(logits)

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Examples:
        """A training file's examples."""
        raise NotImplementedError

    def _prediction(self, logits: torch.Tensor) -> Prediction:
        """What one row's logits say."""
        raise NotImplementedError

    def _text_columns(self) -> list[Column]:
        if not (texts := self.options.text_columns):
            return [*self.usual_texts]
        if len(texts) > 2:
            raise InputError(f"--text_columns must name 1 or 2 columns, not {len(texts)}")
        return [[name] for name in texts]

    def _unlabelled(
        self, path: Path, columns: Sequence[Column], implied_header: Sequence[str] = ()
    ) -> Iterator[Texts]:
        """A table's texts. Where a row is one text, a .txt file may hold one on each line."""
        if len(columns) == 1 and holds_lines(path):
            return ([line.strip()] for _, line in numbered_lines(path))
        return (row.values for row in read_table(path, columns, implied_header, keeps_empty=True))

    def _tokens(
        self, rows: Sequence[Texts], tokenizer: Tokenizer, length: int = 0, is_plain: bool = False
    ) -> list[Example]:
        length = length or self.max_length
        columns = [
            [bounded_for(tokenizer, text, length) for text in column]
            for column in zip(*rows, strict=True)
        ]
        least = tokenizer.num_special_tokens_to_add(pair=len(columns) == 2) + len(columns)
        if length < least:
            raise InputError(f"max_seq_length is {length}, but {self.name} needs {least}")
        if self._prepare_pairs and len(columns) == 2 and not is_plain:
            return self._prepare_pairs([*zip(*columns, strict=True)], tokenizer)
        tokens = tokenizer(*columns, truncation=True, max_length=length)
        return [{key: values[i] for key, values in tokens.items()} for i in range(len(rows))]

    def _with_labels(self, rows: Iterable[tuple[Texts, object]], tokenizer: Tokenizer) -> Examples:
        examples = Examples()
        for chunk in batched(rows, 1000):
            texts, labels = zip(*chunk, strict=True)
            for tokens, label in zip(self._tokens(texts, tokenizer), labels, strict=True):
                examples.append({**tokens, "labels": label})
        return examples

    def _with_new_head(self, loaded: Loaded[Tokenizer], name: str) -> Loaded[Tokenizer]:
        """Starts afresh a head that was loaded by its names and shapes, but had another meaning."""
        weight, *biases = class_layer(model := loaded.model).parameters()
        torch.nn.init.normal_(weight, std=getattr(model.config, "initializer_range", 0.02))
        for bias in biases:
            torch.nn.init.zeros_(bias)
        drop_cross_encoder_files(model)
        self._ready_tokenizer(loaded, name, tokenizer_name=None, has_new_head=True)
        return loaded._replace(new_weights=sorted({*loaded.new_weights, *class_keys(model)}))


def class_layer(model: Supernet) -> torch.nn.Linear:
    return cast(torch.nn.Linear, model.class_layer)


def reorder_outputs(model: Supernet, rows: list[int]) -> None:
    for parameter in class_layer(model).parameters():
        parameter.data = parameter.data[rows]


def class_keys(model: Supernet) -> list[str]:
    parameters = {*class_layer(model).parameters()}
    return [key for key, parameter in model.named_parameters() if parameter in parameters]


def named(classes: Sequence[str]) -> Record:
    names = list(classes) or ["value"]
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def with_texts(texts: Texts) -> Prediction:
    return {"text": texts[0], "text_pair": texts[1]} if len(texts) == 2 else {"text": texts[0]}
