"""Embedders. They learn from scored pairs, from queries with their documents, or from a teacher."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from ..data.examples import Dataset, Examples
from ..data.options import MODEL_LENGTH, USUAL_LENGTH
from ..data.readers.pair_files import TextRows, numbered, read_rows
from ..data.readers.text_files import holds_lines
from ..data.tokenising import bounded_for
from ..errors import InputError, notify, say
from ..evaluation import embedding_metrics
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.embedding import SupernetForEmbedding
from ..models.loading import find_weights, load_model
from ..models.sbert.pooling import paired_similarities
from ..models.supernet import Supernet
from ..storage.model_files import EMBEDDER_KEY, SETFIT_FILES
from ..types import Prediction, Tokenizer
from .base.pretrained import tokenizer_of
from .base.task import Loaded, Predict
from .base.text_rows import TextRowsTask, with_texts

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # by role


class _Side(NamedTuple):
    """The texts of one column, and how they are embedded."""

    texts: Sequence[str]
    prompt_name: str | None
    role: str | None = None

    def distinct(self) -> "_Side":
        return self._replace(texts=[*dict.fromkeys(self.texts)])


class Embedding(TextRowsTask):
    model_class = SupernetForEmbedding
    defaults = {"max_seq_length": MODEL_LENGTH}
    longest_typical_length = USUAL_LENGTH
    unlabelled_target = "source_vectors"
    _model: SupernetForEmbedding

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        """Loads any checkpoint, since the weights that it may lack start out doing nothing."""
        model, _ = load_model(SupernetForEmbedding, name)
        if _has_setfit_head(model):
            notify(f"the SetFit head of {name} is copied along unread; scores are of its vectors")
        return Loaded(model, tokenizer_of(tokenizer_name or name, model), [])

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        if not pretrained:
            return super().load_start(name, pretrained, tokenizer_name)
        loaded = self.load_trained(str(name), tokenizer_name)
        if _has_setfit_head(loaded.model) and not self.learns_from_teacher():
            raise InputError(f"pairs would move the vectors that the SetFit head of {name} reads")
        return loaded

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        """Sets the model's length limit and prompts, which stay unless the options give others."""
        self._model = cast(SupernetForEmbedding, model)
        embedder = self._model.embedder
        tokenizer.model_max_length = embedder.max_seq_length or tokenizer.model_max_length
        super().fit_length(model, tokenizer, is_chosen)
        if self.max_length <= (least := tokenizer.num_special_tokens_to_add()):
            raise InputError(f"max_seq_length is {self.max_length}, but embed needs {least + 1}")
        prompts = {"query": self.options.query_prompt, "document": self.options.document_prompt}
        embedder.prompts = embedder.prompts | {
            name: x for name, x in prompts.items() if x is not None
        }
        embedder.max_seq_length = self.max_length
        setattr(model.config, EMBEDDER_KEY, asdict(embedder))

    def learns_from_teacher(self) -> bool:
        return not self._read(self._files("train")[0]).are_pairs

    def compares_with_source(self) -> bool:
        return not self._read(*self._files("validation")).are_pairs

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        """A file's different texts, with each side of a pair as a text by itself."""
        try:
            rows = self._read(path)  # whether it has scores decides the prompts
        except InputError:
            rows = read_rows(path, self._text_columns(), label=None)
        return self._encode([side.distinct() for side in self._sides(rows)], tokenizer)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        """The one set, in which each text is embedded once, however many rows it is in."""
        rows = self._read(*self._files("validation"))
        sides = [side.distinct() for side in self._sides(rows)]
        data = self._encode(sides, tokenizer)
        source = self._source_vectors(sides) if self.options.source_model else None
        if not rows.are_pairs and source is None:
            raise InputError(
                "single texts are scored against a model's vectors; give --source_model"
            )
        numbers = [np.array(numbered(texts)[1]) for texts in zip(*rows.texts, strict=True)]
        metrics = embedding_metrics.scorer(self._model.embedder, numbers, rows.scores, source)
        constant = {} if rows.scores is None else {"spearman": 0.0}
        return {"": DevSet(data, metrics, constant, scored=len(rows.texts))}

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        columns = [["text"]] if holds_lines(path) else self._text_columns()
        similarity = self._model.embedder.similarity
        for rows in batched(self._unlabelled(path, columns), batch_size):
            sides = (_Side(texts, self.options.prompt_name) for texts in zip(*rows, strict=True))
            batches = (self._ids(self._model, tokenizer, side) for side in sides)
            vectors = [predict([{"input_ids": ids} for ids in batch]) for batch in batches]
            for texts, first, *second in zip(rows, *vectors, strict=True):
                if second:
                    value = paired_similarities(first[None], second[0][None], similarity)
                    yield with_texts(texts) | {"value": float(value)}
                else:
                    yield with_texts(texts) | {"embedding": first.tolist()}

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        """Does nothing, so that a GPT's texts get no end token."""

    def _read(self, path: Path) -> TextRows:
        return read_rows(path, self._text_columns(), self.options.label_column)

    def _sides(self, rows: TextRows) -> list[_Side]:
        """Each column with its prompt. A pair without a score is a query and its document."""
        columns = zip(*rows.texts, strict=True)
        if not rows.are_pairs or rows.scores is not None:
            return [_Side(texts, self.options.prompt_name) for texts in columns]
        prompts, sides = self._model.embedder.prompts, []
        for texts, (role, names) in zip(columns, _PROMPT_NAMES.items(), strict=True):
            known = [name for name in names if name in prompts]
            best = max(known, key=lambda name: bool(prompts[name]), default=None)
            sides.append(_Side(texts, best, role))
        return sides

    def _ids(
        self, model: SupernetForEmbedding, tokenizer: Tokenizer, *sides: _Side
    ) -> list[list[int]]:
        rows = []
        for side in sides:
            texts = (bounded_for(tokenizer, text, self.max_length) for text in side.texts)
            for chunk in batched(texts, 1000):
                rows += model.tokenised(chunk, tokenizer, side.prompt_name, side.role)
        if not all(rows):
            raise InputError("a text is empty, and this tokenizer adds no token to embed it by")
        return rows

    def _encode(self, sides: Sequence[_Side], tokenizer: Tokenizer) -> Examples:
        return Examples({"input_ids": ids} for ids in self._ids(self._model, tokenizer, *sides))

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Examples:
        rows = self._read(path)
        pairs = "pairs, with in-batch negatives" if rows.scores is None else "scored pairs"
        say(f"{path.name} holds {pairs if rows.are_pairs else 'texts, from a teacher'}")
        ids = [self._ids(self._model, tokenizer, side) for side in self._sides(rows)]
        values = zip(*ids, *([rows.scores] if rows.scores else []), strict=True)
        keys = "input_ids", "pair_input_ids", "labels"
        return Examples(dict(zip(keys, row, strict=False)) for row in values)

    def _source_vectors(self, sides: Sequence[_Side]) -> torch.Tensor:
        """The source model's vectors of what this model sees: with its prompts and its length."""
        name = str(self.options.source_model)
        with torch.random.fork_rng([]):
            loaded, tokenizer, _ = self.load_trained(str(find_weights(name)), None)
        source, embedder = cast(SupernetForEmbedding, loaded), self._model.embedder
        if source.embedding_size != self._model.embedding_size:
            raise InputError(
                f"the vectors of {name} have {source.embedding_size} numbers, unlike the model's"
            )
        kept = "prompts", "default_prompt_name", "max_seq_length"
        getattr(source.config, EMBEDDER_KEY).update({key: getattr(embedder, key) for key in kept})
        source.to(self._model.device)
        return source.encode_ids(self._ids(source, tokenizer, *sides))


def _has_setfit_head(model: Supernet) -> bool:
    return SETFIT_FILES[0] in model.source_files
