"""What the tasks share whose rows are one or two texts, cut to a length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch

from ...data.examples import Dataset, Examples, batched
from ...data.options import OWN_LENGTH
from ...data.readers.table import Column, read_table
from ...data.readers.text_files import holds_lines, open_text
from ...data.tokenising import bounded_for
from ...errors import InputError
from ...models.sbert import cross_encoders
from ...models.sbert.library_inputs import prepared
from ...models.supernet import Supernet
from ...types import Example, Prediction, Record, Tokenizer
from .. import OWN_LENGTH_TASKS, USUAL_LENGTH
from .pretrained import PretrainedTask, drop_cross_encoder_files
from .task import Loaded

Texts = Sequence[str]


class TextRowsTask(PretrainedTask):
    _prepare_pairs: Callable[..., list[Example]] | None = None  # as `CrossEncoder` does

    @property
    def typical_length(self) -> int:
        usual = super().typical_length
        return min(usual, USUAL_LENGTH) if self.name in OWN_LENGTH_TASKS else usual

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        """Unless told otherwise, a trained model reads as much as it does in transformers."""
        wanted = (
            self.max_length
            if is_chosen and self.max_length != OWN_LENGTH
            else cross_encoders.length_limit(model.source_files) or tokenizer.model_max_length
        )
        self.max_length = tokenizer.model_max_length = min(wanted, model.max_length)
        model.source_files = cross_encoders.with_length_limit(model.source_files, self.max_length)
        prompt_name = self.options.prompt_name if self.name == "rerank" else None
        if inputs := cross_encoders.pair_inputs(model.source_files, prompt_name):
            self._prepare_pairs = partial(
                prepared,
                model_type=model.config.model_type,
                settings=inputs.settings | {"max_seq_length": self.max_length},
                prompt=inputs.prompt,
            )

    def encode_texts(self, texts: Sequence[Texts], tokenizer: Tokenizer) -> list[list[int]]:
        return [self._tokens([row], tokenizer, is_plain=True)[0]["input_ids"] for row in texts]

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        runs = batched(filter(any, self._unlabelled(path, self._text_columns())), 1000)
        return Examples(one for run in runs for one in self._tokens(run, tokenizer))

    def _text_columns(self) -> list[Column]:
        if len(texts := self.options.text_columns or ["text"]) > 2:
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
