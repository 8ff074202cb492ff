"""What the tasks share whose rows are one or two texts, cut to a length."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, cast

import torch

from ...data.columns import column_of, find_columns
from ...data.data_file import data_file
from ...data.examples import Dataset, Examples
from ...data.options import OWN_LENGTH
from ...data.readers.table import Column, has_columns, read_table
from ...data.readers.text_files import holds_lines, open_text
from ...data.splitting import RowLayout
from ...data.tokenising import bounded_for
from ...errors import InputError
from ...iteration import batched
from ...models.sbert import cross_encoders
from ...models.sbert.library_inputs import prepared
from ...models.supernet import Supernet
from ...types import Example, Prediction, Record, Tokenizer
from .pretrained import PretrainedTask, drop_cross_encoder_files
from .task import Loaded

Texts = Sequence[str]


class TextRowsTask(PretrainedTask):
    """A task whose rows are one or two texts, cut to a length."""

    may_trim_vocabulary = True
    usual_texts: ClassVar[Sequence[Column]] = [["text"]]
    needs_label_column: ClassVar[bool] = False
    _prepare_pairs: Callable[..., list[Example]] | None = None  # as `CrossEncoder` does

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        """Unless told otherwise, a trained model reads as much as it does in transformers."""
        wanted = (
            self.max_length
            if is_chosen and self.max_length != OWN_LENGTH
            else cross_encoders.length_limit(model.source_files) or tokenizer.model_max_length
        )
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
        """Those that the column of its classes may have, the likeliest first."""
        return ()

    def missing_columns(self, path: Path, needs_label: bool, classes: Collection[str]) -> Record:
        if not (self.reads_own_files and data_file(path).is_table and path.is_file()):
            return {}
        named = self.options.text_columns
        lacks_texts = not named and (
            not has_columns(path, self.usual_texts) or has_columns(path, [["text"], ["text_pair"]])
        )
        is_unnamed = (
            needs_label and self.needs_label_column and self.options.label_column == "label"
        )
        lacks_label = is_unnamed and not has_columns(path, [["label"]])
        if not lacks_texts and not lacks_label:
            return {}
        columns = find_columns(path, named, are_pairs=self.ranks_documents)
        found: Record = {"text_columns": tuple(columns.texts)} if lacks_texts else {}
        return found | ({"label_column": columns.only_label(path)} if lacks_label else {})

    def row_layout(self, path: Path) -> RowLayout:
        column = column_of(path, self.options.text_columns[:1] or self.usual_texts[0])
        return RowLayout(column, self.class_columns)

    def encode_texts(self, texts: Sequence[Texts], tokenizer: Tokenizer) -> list[list[int]]:
        return [self._tokens([row], tokenizer, is_plain=True)[0]["input_ids"] for row in texts]

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        runs = batched(filter(any, self._unlabelled(path, self._text_columns())), 1000)
        return Examples(one for run in runs for one in self._tokens(run, tokenizer))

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
            with open_text(path) as file:
                yield from ([line.strip()] for line in file)
        else:
            rows = read_table(path, columns, implied_header, keeps_empty=True)
            yield from (row.values for row in rows)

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
        def examples() -> Iterator[Example]:
            for run in batched(rows, 1000):
                texts, labels = zip(*run, strict=True)
                for tokens, label in zip(self._tokens(texts, tokenizer), labels, strict=True):
                    yield {**tokens, "labels": label}

        return Examples(examples())

    def _with_new_head(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        """Where the checkpoint's has the same names and shapes, but another meaning."""
        weight, *biases = class_layer(model := loaded.model).parameters()
        torch.nn.init.normal_(weight, std=model.config.initializer_range)
        for bias in biases:
            torch.nn.init.zeros_(bias)
        drop_cross_encoder_files(model)
        self._ready_tokenizer(loaded, name, tokenizer_name, has_new_head=True)
        return loaded._replace(new_weights=sorted({*loaded.new_weights, *class_keys(model)}))


def class_layer(model: Supernet) -> torch.nn.Linear:
    return cast(torch.nn.Linear, model.class_layer)


def reorder_outputs(model: Supernet, rows: list[int]) -> None:
    for parameter in class_layer(model).parameters():
        parameter.data = parameter.data[rows]


def class_keys(model: Supernet) -> list[str]:
    own = {*class_layer(model).parameters()}
    return [key for key, parameter in model.named_parameters() if parameter in own]


def named(classes: Sequence[str]) -> Record:
    names = list(classes) or ["value"]
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def with_texts(texts: Texts) -> Prediction:
    record = Prediction(text=texts[0])
    if len(texts) == 2:
        record["text_pair"] = texts[1]
    return record
